// Packed codes to planar uint8 images.
#include "cuda/decode.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

struct ReconstructArguments {
  ReconstructParams params;
  Tiling tiling;
};

__device__ __forceinline__ uint32_t pack_pixels(const float* sums) {
  return round_to_pixel(sums[0]) | round_to_pixel(sums[1]) << 8 | round_to_pixel(sums[2]) << 16 |
         round_to_pixel(sums[3]) << 24;
}

// Writes the first min(room, kStripWidth) pixels of a strip: in one store where that is aligned.
__device__ __forceinline__ void store_strip(const float (&sums)[kStripWidth], int room,
                                            uint8_t* target) {
  const uint64_t pixels = pack_pixels(sums) | static_cast<uint64_t>(pack_pixels(sums + 4)) << 32;
  if (room >= kStripWidth && reinterpret_cast<uintptr_t>(target) % kStripWidth == 0) {
    *reinterpret_cast<uint64_t*>(target) = pixels;
    return;
  }
#pragma unroll 1
  for (int x = 0; x < min(room, kStripWidth); ++x) {
    target[x] = static_cast<uint8_t>(pixels >> 8 * x);
  }
}

template <int kChannels>
__global__ void __launch_bounds__(kReconstructThreads, kReconstructResident)
    reconstruct_kernel(const __grid_constant__ ReconstructArguments arguments) {
  constexpr int kRows = kReconstructRowsPerThread;
  const ReconstructParams& params = arguments.params;
  const int height = static_cast<int>(params.shape.height);
  const int width = static_cast<int>(params.shape.width);
  const BlockTile tile = block_tile(arguments.tiling);
  const int top = tile.row * kTileSide, left = tile.column * kTileSide;

  float sums[kChannels][kRows][kStripWidth] = {};
  const int64_t position = params.index ? params.index[tile.image] : tile.image;
  if (position >= 0 && position < params.code_count) {
    const int64_t code_bytes = params.shape.rank * (kWeightBytes + kChannels + height + width);
    decode_tile(params.codes + position * code_bytes, params.shape, top, left, shared_memory(),
                sums);
  }

  uint8_t* image = params.images + tile.image * kChannels * height * width;
  const int column = left + strip_column();
#pragma unroll
  for (int y = 0; y < kRows; ++y) {
    const int row = top + strip_row<kRows>() + y;
    if (row >= height || column >= width) break;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      store_strip(sums[c][y], width - column, image + (c * height + row) * width + column);
    }
  }
}

}  // namespace

void reconstruct(const ReconstructParams& params, const Launch& launch) {
  void (*const by_channels[kMaxChannels])(ReconstructArguments) = {
      reconstruct_kernel<1>, reconstruct_kernel<2>, reconstruct_kernel<3>, reconstruct_kernel<4>};
  for_each_grid(plan_reconstruct(params.shape), params.count, current_device(),
                [&](const Grid& grid, const Tiling& tiling) {
                  launch_kernel("reconstruct", by_channels[params.shape.channels - 1], grid,
                                launch.stream, ReconstructArguments{params, tiling});
                });
}

}  // namespace tdmer::cuda
