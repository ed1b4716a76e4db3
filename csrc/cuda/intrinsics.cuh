// Shared memory and inline PTX. tests/cuda_emu/shim replaces this header.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace tdmer::cuda {

// The block's Grid::shared_bytes, aligned to 16.
__device__ __forceinline__ float* shared_memory() {
  extern __shared__ float4 dynamic_shared[];
  return reinterpret_cast<float*>(dynamic_shared);
}

// Rounds half to even and clamps to 0..255. NaN gives 0.
__device__ __forceinline__ uint32_t round_to_pixel(float value) {
  uint32_t pixel;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(pixel) : "f"(value));
  return pixel;
}

// The bits of the nearest IEEE half. They leave through an integer register because ptxas 13.0
// compiles a byte store from the half's own register as a conversion of its value to uint8.
__device__ __forceinline__ uint16_t round_to_float16(float value) {
  uint32_t bits;
  asm("{ .reg .b16 half; cvt.rn.f16.f32 half, %1; cvt.u32.u16 %0, half; }"
      : "=r"(bits)
      : "f"(value));
  return static_cast<uint16_t>(bits);
}

__device__ __forceinline__ float float16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace tdmer::cuda
