// Float factors to packed codes: a warp per component.
#include <algorithm>

#include "cuda/code.cuh"
#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

constexpr int kWarps = 4;

// Writes a column's levels and returns its largest magnitude.
__device__ __forceinline__ float quantize_column(const float* column, int size, uint8_t* levels) {
  const int lane = threadIdx.x % kWarpSize;
  float peak = 0.0f;
  for (int i = lane; i < size; i += kWarpSize) peak = fmaxf(peak, fabsf(column[i]));
  peak = warp_reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  const float scale = level_scale(peak);
  for (int i = lane; i < size; i += kWarpSize) levels[i] = level_byte(rintf(column[i] * scale));
  return peak;
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    quantize_kernel(const __grid_constant__ QuantizeParams params) {
  const int channels = static_cast<int>(params.shape.channels);
  const int height = static_cast<int>(params.shape.height);
  const int width = static_cast<int>(params.shape.width);
  const int entries = channels + height + width;
  const int64_t components = params.count * params.shape.rank;

  for (int64_t i = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; i < components;
       i += int64_t{gridDim.x} * kWarps) {
    const float* columns = params.factors + i * entries;
    uint8_t* component = params.codes + i * (kWeightBytes + entries);
    uint8_t* levels = component + kWeightBytes;
    const float peak_a = quantize_column(columns, channels, levels);
    const float peak_b = quantize_column(columns + channels, height, levels + channels);
    const float peak_c =
        quantize_column(columns + channels + height, width, levels + channels + height);
    if (threadIdx.x % kWarpSize == 0) store_weight(weight_bits(peak_a, peak_b, peak_c), component);
  }
}

}  // namespace

void quantize(const QuantizeParams& params, const Launch& launch) {
  const int64_t wanted = (params.count * params.shape.rank + kWarps - 1) / kWarps;
  const int blocks = static_cast<int>(std::min<int64_t>(wanted, current_device().max_blocks));
  launch_kernel("quantize", quantize_kernel, Grid{blocks, kWarps * kWarpSize, 0}, launch.stream,
                params);
}

}  // namespace tdmer::cuda
