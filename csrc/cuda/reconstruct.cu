// Packed codes to planar uint8 images.
#include "cuda/decode.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"
#include "cuda/pixel_strip.cuh"

namespace tdmer::cuda {
namespace {

struct ReconstructArguments {
  ReconstructParams params;
  Tiling tiling;
};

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
