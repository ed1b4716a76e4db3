// A block's view of the image that it is fitting.
#pragma once

#include "cuda/als_plan.h"
#include "cuda/numeric.cuh"

namespace tdmer::cuda {

enum Mode : int { kModeA, kModeB, kModeC };

// Matrices are row-major with one component a column. Padding rows and columns hold zeros.
// In a tuned kernel every field but the workspace's address is a compile-time constant.
struct AlsState : AlsGeometry {
  int threads;
  int padded_rank;

  uint64_t* warp_sums;  // [warps]
  float* statistics;    // [kModes][padded_rank], a norm, gain or peak for each column
  float* floors;        // [padded_rank], what the ridge added to the system's diagonal
  float* pivots;        // [padded_rank][4], the diagonal 4x4 blocks of the Cholesky factor
  float* system;        // [padded_rank][pitch], the normal equations' lower block triangle
  float* factors;       // [factor_rows][pitch], a above b above c
  uint4* patches;       // [channels][height_quads][patch_pitch], a word for each row of 4 pixels
  float* gram_c;        // [padded_rank][pitch], laid out as the system
  float* projected;     // [channels][padded side][padded_rank], the image times b or c
  float* previous;      // as `factors`, the last sweep's fit before its extrapolation

  __device__ __forceinline__ AlsState(const AlsLayout& layout, int block_threads, void* workspace)
      : AlsGeometry(layout.geometry), threads(block_threads), padded_rank(rank_quads * kQuad) {
    float* global =
        static_cast<float*>(workspace) + int64_t{blockIdx.x} * (layout.workspace_bytes / 4);
    const auto at = [&](Placement place) {
      return (place.shared ? shared_memory() : global) + place.offset;
    };
    warp_sums = reinterpret_cast<uint64_t*>(shared_memory() + layout.warp_sums.offset);
    statistics = shared_memory() + layout.statistics.offset;
    floors = shared_memory() + layout.floors.offset;
    pivots = shared_memory() + layout.pivots.offset;
    system = at(layout.system);
    factors = at(layout.factors);
    patches = reinterpret_cast<uint4*>(at(layout.patches));
    gram_c = at(layout.gram_c);
    projected = at(layout.projected);
    previous = at(layout.previous);
  }

  __device__ __forceinline__ int size(int mode) const {
    return mode == kModeA ? channels : mode == kModeB ? height : width;
  }
  __device__ __forceinline__ int padded_size(int mode) const {
    return kQuad * (mode == kModeA ? 1 : mode == kModeB ? height_quads : width_quads);
  }
  __device__ __forceinline__ int first_row(int mode) const {
    return mode == kModeA ? 0 : mode == kModeB ? kQuad : kQuad + padded_size(kModeB);
  }
  __device__ __forceinline__ float* factor(int mode) const {
    return factors + first_row(mode) * pitch;
  }
  __device__ __forceinline__ int mode_of_row(int row) const {
    return row < first_row(kModeB) ? kModeA : row < first_row(kModeC) ? kModeB : kModeC;
  }

  // A component's entries are a_r, b_r and c_r without padding, as in params.h.
  __device__ __forceinline__ int entries() const { return channels + height + width; }
  __device__ __forceinline__ int first_entry(int mode) const {
    return mode == kModeA ? 0 : mode == kModeB ? channels : channels + height;
  }
  __device__ __forceinline__ int row_of_entry(int entry) const {
    const int mode = entry < channels ? kModeA : entry < channels + height ? kModeB : kModeC;
    return first_row(mode) + entry - first_entry(mode);
  }

  // Shares work(0) to work(count - 1) among the block's threads. There is no barrier.
  template <typename Work>
  __device__ __forceinline__ void for_each(int count, Work work) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < static_cast<unsigned>(count); i += threads) {
      work(static_cast<int>(i));
    }
  }

  // The sum over the block, for every thread. Integers add up the same in any order. Its barrier
  // also publishes what was written before the call; another must come before the next call.
  __device__ __forceinline__ uint64_t block_sum(uint64_t value) const {
    value = warp_reduce(value, [](uint64_t a, uint64_t b) { return a + b; });
    if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
    __syncthreads();  // every warp's sum is written
    uint64_t sum = 0;
#pragma unroll 1
    for (int warp = 0; warp < threads / kWarpSize; ++warp) sum += warp_sums[warp];
    return sum;
  }
};

__device__ __forceinline__ uint32_t patch_row(const uint4& patch, int y) {
  return y == 0 ? patch.x : y == 1 ? patch.y : y == 2 ? patch.z : patch.w;
}

}  // namespace tdmer::cuda
