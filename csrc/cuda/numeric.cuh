// Small arithmetic shared by the kernels: vector loads, bfloat16 and warp reductions.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/intrinsics.cuh"

namespace tdmer::cuda {

// Copies kCount floats from a 16-byte aligned address into registers.
template <int kCount>
__device__ __forceinline__ void load_floats(const float* source, float (&values)[kCount]) {
  static_assert(kCount % 4 == 0);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 quad = *reinterpret_cast<const float4*>(source + i);
    values[i] = quad.x, values[i + 1] = quad.y, values[i + 2] = quad.z, values[i + 3] = quad.w;
  }
}

__device__ __forceinline__ void store_quad(float* target, const float* values) {
  *reinterpret_cast<float4*>(target) = make_float4(values[0], values[1], values[2], values[3]);
}

// sums += scale * values
template <int kCount>
__device__ __forceinline__ void add_multiple(float scale, const float (&values)[kCount],
                                             float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = fmaf(scale, values[i], sums[i]);
}

// The permutation does the work of a shift and a mask.
__device__ __forceinline__ float byte_to_float(uint32_t word, int byte) {
  return static_cast<float>(__byte_perm(word, 0, 0x4440 + byte));
}

// The bits of the nearest bfloat16, ties to even.
__device__ __forceinline__ uint16_t round_to_bfloat16(float value) {
  if (value != value) return 0x7fc0;
  const uint32_t bits = __float_as_uint(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// A value that all lanes have. The shuffle proves that to the compiler, which otherwise guards each
// shuffle in a loop that depends on it against divergence.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// The sum over this lane and those before it.
__device__ __forceinline__ int warp_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_sync(kWholeWarp, value, lane_index() - distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Every lane receives the result, and the order of operations is fixed.
template <typename Value, typename Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

}  // namespace tdmer::cuda
