// The image that the policy op works on, and the vectors that it uses.
#pragma once

#include "cpu/simd.h"
#include "policy_math.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

using namespace policy_math;

// AVX-512 keeps to the vectors of AVX2.
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
constexpr int kRun = 32;
#else
constexpr int kRun = 16;
#endif
constexpr int kRgbRun = kPolicyChannels * kRun;  // after it, the lanes' channels recur

typedef uint8_t ByteRun __attribute__((vector_size(kRun)));
// Every second value of a run. Even and odd values are widened and joined without shuffles.
typedef int16_t Levels __attribute__((vector_size(kRun)));
typedef uint16_t UnsignedLevels __attribute__((vector_size(kRun)));

// Channels last and dense. A margin on both sides may be read and written, and holds anything.
struct Canvas {
  uint8_t* data;
  int height, width;

  int row_values() const { return width * kPolicyChannels; }
  int values() const { return height * row_values(); }
  int margin() const { return round_up(row_values() + 2 * kRgbRun, 64); }
  uint8_t* at(int x, int y) const { return data + y * row_values() + x * kPolicyChannels; }
};

TDMER_INLINE Levels all_levels(int value) { return Levels{} + static_cast<int16_t>(value); }

// The values 0, 2, 4... places after `from`.
TDMER_INLINE Levels load_levels(const uint8_t* from) { return load<Levels>(from) & 255; }

TDMER_INLINE Levels high_bytes(UnsignedLevels values) { return (Levels)(values >> 8); }

// a * b >> 16
TDMER_INLINE Levels high_product(Levels a, Levels b) {
#if defined(TDMER_AVX2) || defined(TDMER_AVX512)
  return (Levels)_mm256_mulhi_epi16((__m256i)a, (__m256i)b);
#elif defined(TDMER_SSE2)
  return (Levels)_mm_mulhi_epi16((__m128i)a, (__m128i)b);
#else
  typedef int32_t Wide __attribute__((vector_size(2 * kRun)));
  const Wide product = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector(product >> 16, Levels);
#endif
}

// One of three values in each lane, by the channel of the lane's place in the image.
struct ByChannel {
  Levels from[kPolicyChannels];  // by the first lane's channel

  ByChannel(int red, int green, int blue) {
    static constexpr int16_t kChannels[] = {0, 2, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1, 0, 2, 1};
    for (int first = 0; first < kPolicyChannels; ++first) {
      const Levels channels = load<Levels>(kChannels + 2 * first % kPolicyChannels);
      from[first] = channels == 0   ? all_levels(red)
                    : channels == 1 ? all_levels(green)
                                    : all_levels(blue);
    }
  }
};

// Fills `to` with levels_at(place, channel), the results for every second value from `place` on.
// They must be from 0 to 255. `channel` is that of `place`.
template <class LevelsAt>
TDMER_INLINE void fill_levels(const Canvas& to, LevelsAt levels_at) {
  uint8_t* const data = to.data;
  for (int64_t first = 0, end = to.values(); first < end; first += kRgbRun) {
    TDMER_UNROLL
    for (int i = 0; i < kRgbRun; i += kRun) {
      const Levels even = levels_at(first + i, i % kPolicyChannels);
      const Levels odd = levels_at(first + i + 1, (i + 1) % kPolicyChannels);
      store(data + first + i, (UnsignedLevels)even | (UnsignedLevels)odd << 8);
    }
  }
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
