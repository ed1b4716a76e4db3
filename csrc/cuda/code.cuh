// The arithmetic of a packed code: levels and the weight.
#pragma once

#include "cuda/intrinsics.cuh"
#include "params.h"

namespace tdmer::cuda {

// What turns a column whose largest magnitude is `peak` into levels. Torch divides a number by a
// tensor through the reciprocal, and doing the same gives the twin's bytes exactly.
__device__ __forceinline__ float level_scale(float peak) {
  return peak > kNegligible * kNegligible ? 1.0f / peak * kLevels : 0.0f;
}

__device__ __forceinline__ uint8_t level_byte(float level) {
  return static_cast<uint8_t>(round_to_pixel(level + kZeroPoint));
}

__device__ __forceinline__ uint16_t weight_bits(float peak_a, float peak_b, float peak_c) {
  return round_to_float16(fminf(peak_a * peak_b * peak_c, kMaxWeight));
}

// What multiplies the product of three levels.
__device__ __forceinline__ float decoding_weight(uint16_t bits) {
  return float16_to_float(bits) * (1.0f / (kLevels * kLevels * kLevels));
}

__device__ __forceinline__ uint16_t load_weight(const uint8_t* component) {
  return static_cast<uint16_t>(component[0] | component[1] << 8);
}

__device__ __forceinline__ void store_weight(uint16_t bits, uint8_t* component) {
  component[0] = static_cast<uint8_t>(bits);
  component[1] = static_cast<uint8_t>(bits >> 8);
}

}  // namespace tdmer::cuda
