// Stands in for csrc/cuda/intrinsics.cuh, and for the part of CUDA C++ that the kernels use.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "scheduler.h"

#define __host__
#define __device__
#ifdef CUDA_EMU_FLATTEN
#define __global__ __attribute__((flatten))
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __global__
#define __forceinline__ inline
#endif
#define __grid_constant__
#define __launch_bounds__(...)

#define __syncthreads() cuda_emu::block_barrier({__FILE__, __LINE__})
#define __syncwarp() cuda_emu::warp_barrier({__FILE__, __LINE__})
#define sync_warps(barrier, threads) cuda_emu::named_barrier({__FILE__, __LINE__}, barrier, threads)
#define warp_sum(value) cuda_emu::sum({__FILE__, __LINE__}, value)
#define __shfl_sync(mask, value, lane) cuda_emu::shuffle({__FILE__, __LINE__}, mask, value, lane)
#define __ballot_sync(mask, predicate) cuda_emu::ballot({__FILE__, __LINE__}, mask, predicate)
#define __any_sync(mask, predicate) (__ballot_sync(mask, predicate) != 0)
#define __shfl_xor_sync(mask, value, distance) \
  cuda_emu::shuffle_xor({__FILE__, __LINE__}, mask, value, distance)

inline const cuda_emu::Index& threadIdx = cuda_emu::thread_index;
inline const cuda_emu::Index& blockIdx = cuda_emu::block_index;
inline const cuda_emu::Index& blockDim = cuda_emu::block_size;
inline const cuda_emu::Index& gridDim = cuda_emu::grid_size;

namespace cuda_emu {

inline unsigned ballot(Site site, unsigned mask, bool predicate) {
  const uint64_t* lanes = warp_exchange(site, mask, predicate);
  unsigned votes = 0;
  for (int lane = 0; lane < tdmer::cuda::kWarpSize; ++lane) votes |= lanes[lane] << lane;
  return votes;
}

inline int sum(Site site, int value) {
  const uint64_t* lanes = warp_exchange(site, tdmer::cuda::kWholeWarp, value);
  uint64_t total = 0;
  for (int lane = 0; lane < tdmer::cuda::kWarpSize; ++lane) total += lanes[lane];
  return static_cast<int>(total);
}

// As on a GPU, only the low five bits of `lane` count.
template <typename Value>
Value shuffle(Site site, unsigned mask, Value value, unsigned lane) {
  uint64_t bits = 0;
  static_assert(sizeof value <= sizeof bits);
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* lanes = warp_exchange(site, mask, bits);
  std::memcpy(&value, &lanes[lane % tdmer::cuda::kWarpSize], sizeof value);
  return value;
}

template <typename Value>
Value shuffle_xor(Site site, unsigned mask, Value value, int distance) {
  return shuffle(site, mask, value, threadIdx.x ^ distance);
}

}  // namespace cuda_emu

// As aligned as on a GPU, so that UBSan reports the accesses that would fault there.
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
  const auto pick = [&](int i) { return (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return static_cast<unsigned>(pick(0) | pick(1) | pick(2) | pick(3));
}

inline uint8_t __ldg(const uint8_t* byte) { return *byte; }

// Only one thread runs at a time.
inline int atomicAdd(int* sum, int value) { return (*sum += value) - value; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((static_cast<uint64_t>(high) << 32 | low) >> (shift & 31));
}

inline uint64_t __umul64hi(uint64_t a, uint64_t b) {
  return static_cast<uint64_t>(static_cast<unsigned __int128>(a) * b >> 64);
}

inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }

// Unlike CUDA's, these refuse mixed types, whose conversions differ between the two compilers.
template <typename Integer>
Integer min(Integer a, Integer b) {
  return a < b ? a : b;
}
template <typename Integer>
Integer max(Integer a, Integer b) {
  return a < b ? b : a;
}

namespace tdmer::cuda {

inline float* shared_memory() { return cuda_emu::block_shared_memory; }

inline unsigned fresh_thread_index() { return threadIdx.x; }

inline uint32_t bits_from(uint64_t bits, uint32_t first) {
  return first < 64 ? static_cast<uint32_t>(bits >> first) : 0;
}

inline uint32_t round_to_pixel(float value) {
  return value > 0.0f ? static_cast<uint32_t>(rintf(value < 255.0f ? value : 255.0f)) : 0;
}

inline uint32_t pack_pixels(const float* values) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= round_to_pixel(values[i]) << 8 * i;
  return word;
}

inline uint16_t round_to_float16(float value) {
  const int sign = __float_as_uint(value) >> 16 & 0x8000;
  const float magnitude = fabsf(value);
  if (value != value) return 0x7fff;
  if (magnitude >= 65520.0f) return static_cast<uint16_t>(sign | 0x7c00);
  // Counts units in the last place; a carry out of the significand raises the exponent.
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  const int units = static_cast<int>(rintf(ldexpf(magnitude, 10 - exponent)));
  return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + units));
}

inline float float16_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = fraction ? NAN : INFINITY;
  if (exponent < 31) magnitude = ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

}  // namespace tdmer::cuda
