// Single values of float32, bfloat16 or float16 tensors.
#pragma once

#include "cuda/numeric.cuh"
#include "params.h"

namespace tdmer::cuda {

__device__ __forceinline__ float read_float(const Tensors& tensors, int64_t place) {
  if (tensors.type == OutputType::kFloat32) {
    return reinterpret_cast<const float*>(tensors.data)[place];
  }
  const uint16_t bits = reinterpret_cast<const uint16_t*>(tensors.data)[place];
  return tensors.type == OutputType::kFloat16 ? float16_to_float(bits)
                                              : __uint_as_float(uint32_t{bits} << 16);
}

__device__ __forceinline__ void write_float(void* out, OutputType type, int64_t place,
                                            float value) {
  if (type == OutputType::kFloat32) {
    static_cast<float*>(out)[place] = value;
  } else {
    static_cast<uint16_t*>(out)[place] =
        type == OutputType::kFloat16 ? round_to_float16(value) : round_to_bfloat16(value);
  }
}

}  // namespace tdmer::cuda
