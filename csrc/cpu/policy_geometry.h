// The policy op's transforms that move or cover pixels.
#pragma once

#include "cpu/policy_canvas.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// At the last row or column the second tap has no share, so it may lie in the margin.
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
typedef int32_t Octet __attribute__((vector_size(32)));  // a number for each of eight pixels

TDMER_INLINE Octet octet_taps(Octet positions, int side) {
  return clamp((positions + kTapOffset) >> kTapShift, Octet{},
               Octet{} + ((side - 1) << kShareBits));
}

TDMER_INLINE __m256i spread(const uint8_t* from) { return _mm256_set1_epi64x(load<int64_t>(from)); }

// Mixes pixels kLane and kLane + 4, one in each half. Gives their channels minus 128, as int32.
template <int kLane>
TDMER_INLINE __m256i mix_pair(const uint8_t* upper, const uint8_t* lower, const uint32_t* places,
                              __m256i across, __m256i down) {
  const uint32_t first = places[kLane], second = places[kLane + 4];
  const __m256i rows = _mm256_blend_epi32(
      _mm256_blend_epi32(spread(upper + first), spread(lower + first), 0xcc),
      _mm256_blend_epi32(spread(upper + second), spread(lower + second), 0xcc), 0xf0);
  const __m256i by_channel = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 3, 8, 11, 1, 4, 9, 12, 2, 5, 10, 13, -1, -1, -1, -1));
  const __m256i taps = _mm256_shuffle_epi8(rows, by_channel) ^ _mm256_set1_epi8(-128);
  const __m256i mixed =
      _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_shuffle_epi32(across, kLane * 0x55), taps),
                        _mm256_shuffle_epi32(down, kLane * 0x55));
  return (__m256i)(((Octet)mixed + (1 << (2 * kShareBits - 1))) >> 2 * kShareBits);
}

// Eight pixels at a time. What runs past a row's end is overwritten by the next row.
void resample(const Canvas from, const Canvas to, const Affine affine) {
  static_assert(kFill == 128, "a masked pixel becomes the fill");
  constexpr int kMostPixels = round_up(kMaxSide, 8);
  alignas(32) uint32_t places[kMostPixels], across[kMostPixels], down[kMostPixels];
  const Octet lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  const __m256i without_gaps = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const int row = from.row_values();
  for (int y = 0; y < from.height; ++y) {
    Octet xs = position_of(affine.x, 0, y) + affine.x.per_column * lanes;
    Octet ys = position_of(affine.y, 0, y) + affine.y.per_column * lanes;
    for (int x = 0; x < from.width; x += 8) {
      const Octet inside = (xs >= 0) & (xs < from.width << kPositionBits) & (ys >= 0) &
                           (ys < from.height << kPositionBits);
      const Octet columns = octet_taps(xs, from.width), rows = octet_taps(ys, from.height);
      const Octet right = columns & (kWholeShare - 1), lower = rows & (kWholeShare - 1);
      const Octet bytes = (kWholeShare - right) | right << 8;
      store(places + x, (rows >> kShareBits) * row + (columns >> kShareBits) * kPolicyChannels);
      store(across + x, bytes | bytes << 16);
      store(down + x, ((kWholeShare - lower) | lower << 16) & inside);
      xs += 8 * affine.x.per_column;
      ys += 8 * affine.y.per_column;
    }
    for (int x = 0; x < from.width; x += 8) {
      const uint8_t *const upper = from.data, *const lower = from.data + row;
      const __m256i first = load<__m256i>(across + x), second = load<__m256i>(down + x);
      const __m256i centred = _mm256_packs_epi16(
          _mm256_packs_epi32(mix_pair<0>(upper, lower, places + x, first, second),
                             mix_pair<1>(upper, lower, places + x, first, second)),
          _mm256_packs_epi32(mix_pair<2>(upper, lower, places + x, first, second),
                             mix_pair<3>(upper, lower, places + x, first, second)));
      const __m256i pixels = _mm256_shuffle_epi8(centred ^ _mm256_set1_epi8(-128), without_gaps);
      store(to.at(x, y), _mm256_castsi256_si128(pixels));
      store(to.at(x + 4, y), _mm256_extracti128_si256(pixels, 1));
    }
  }
}
#else
void resample(const Canvas from, const Canvas to, const Affine affine) {
  memset(to.data, kFill, to.values());
  for (int y = 0; y < from.height; ++y) {
    for (int x = 0; x < from.width; ++x) {
      const int across = position_of(affine.x, x, y), down = position_of(affine.y, x, y);
      if (!is_inside(across, from.width) || !is_inside(down, from.height)) continue;
      const int columns = taps_of(across, from.width), rows = taps_of(down, from.height);
      const uint8_t* const upper = from.at(columns >> kShareBits, rows >> kShareBits);
      const uint8_t* const lower = upper + from.row_values();
      TDMER_UNROLL
      for (int c = 0; c < kPolicyChannels; ++c) {
        to.at(x, y)[c] = round_mixed(mix(mix(upper[c], upper[c + kPolicyChannels], columns),
                                         mix(lower[c], lower[c + kPolicyChannels], columns), rows));
      }
    }
  }
}
#endif

void translate(const Canvas from, const Canvas to, int right, int down) {
  memset(to.data, kFill, to.values());
  const int first = max(0, right), count = min(to.width, to.width + right) - first;
  for (int y = max(0, down); count > 0 && y < min(to.height, to.height + down); ++y) {
    memcpy(to.at(first, y), from.at(first - right, y - down), count * kPolicyChannels);
  }
}

void cut_out(const Canvas image, int left, int top, int side) {
  const int first = max(0, left), count = min(image.width, left + side) - first;
  for (int y = max(0, top); count > 0 && y < min(image.height, top + side); ++y) {
    memset(image.at(first, y), 0, count * kPolicyChannels);
  }
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
