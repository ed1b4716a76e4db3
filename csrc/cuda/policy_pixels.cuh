// One output pixel of each of the policy op's transforms. A pixel is a word, with red lowest.
#pragma once

#include "cuda/intrinsics.cuh"
#include "policy_math.h"

namespace tdmer::cuda {

using namespace policy_math;

constexpr uint32_t kEachChannel = 0x010101;

struct Canvas {
  uint32_t* pixels;
  int height, width;

  __device__ __forceinline__ int count() const { return height * width; }
  __device__ __forceinline__ uint32_t at(int x, int y) const { return pixels[y * width + x]; }
};

__device__ __forceinline__ int level_of(uint32_t pixel, int channel) {
  return pixel >> 8 * channel & 255;
}

// The pixel whose levels are level_in(channel).
template <typename LevelIn>
__device__ __forceinline__ uint32_t make_pixel(LevelIn level_in) {
  uint32_t pixel = 0;
#pragma unroll
  for (int c = 0; c < kPolicyChannels; ++c) pixel |= static_cast<uint32_t>(level_in(c)) << 8 * c;
  return pixel;
}

__device__ __forceinline__ int blend_level(int level, int base, int factor) {
  return within(base + ((level - base) * factor >> kFactorBits), 0, 255);
}

__device__ __forceinline__ uint32_t blend_pixel(uint32_t pixel, uint32_t base, int factor) {
  return make_pixel(
      [&](int c) { return blend_level(level_of(pixel, c), level_of(base, c), factor); });
}

__device__ __forceinline__ uint32_t grey_pixel(uint32_t pixel) {
  constexpr uint32_t kShares = kRedShare | kGreenShare << 8 | kBlueShare << 16;
  return (__dp4a(pixel, kShares, 128u) >> 8) * kEachChannel;
}

// Red and blue are summed in the halves of one word. The border is not smoothed.
__device__ __forceinline__ uint32_t smoothed_pixel(const Canvas& from, int x, int y) {
  if (x == 0 || y == 0 || x == from.width - 1 || y == from.height - 1) return from.at(x, y);
  uint32_t outer = 0, green = 0;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const uint32_t pixel = from.at(x + i % 3 - 1, y + i / 3 - 1), weight = i == 4 ? 5 : 1;
    outer += weight * (pixel & 0xff00ff);
    green += weight * level_of(pixel, 1);
  }
  return make_pixel([&](int c) { return ((c == 1 ? green : outer >> 8 * c & 0xffff) + 6) / 13; });
}

__device__ __forceinline__ uint32_t resampled_pixel(const Canvas& from, const Affine& affine, int x,
                                                    int y) {
  const int across = position_of(affine.x, x, y), down = position_of(affine.y, x, y);
  if (!is_inside(across, from.width) || !is_inside(down, from.height)) return kFill * kEachChannel;
  const int columns = taps_of(across, from.width), rows = taps_of(down, from.height);
  const int left = columns >> kShareBits, right = min(left + 1, from.width - 1);
  const int top = rows >> kShareBits, bottom = min(top + 1, from.height - 1);
  const uint32_t taps[] = {from.at(left, top), from.at(right, top), from.at(left, bottom),
                           from.at(right, bottom)};
  return make_pixel([&](int c) {
    return round_mixed(mix(mix(level_of(taps[0], c), level_of(taps[1], c), columns),
                           mix(level_of(taps[2], c), level_of(taps[3], c), columns), rows));
  });
}

__device__ __forceinline__ bool is_in_box(int x, int y, int height, int width) {
  return x >= 0 && x < width && y >= 0 && y < height;
}

}  // namespace tdmer::cuda
