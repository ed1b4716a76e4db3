// Gather, decode, crop, resize, flip, brighten and normalise in one launch. A block brings one
// source tile into shared memory as uint8, then writes the outputs that the tile owns.
#include "cuda/batch_axis.cuh"
#include "cuda/batch_source.cuh"
#include "cuda/decode.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

constexpr int kBatchWarps = kBatchThreads / kWarpSize;

struct BatchArguments {
  BatchParams params;
  Tiling tiling;
};

// All that a block needs to turn its tile into outputs.
struct View {
  Axis rows, columns;
  bool flip;
  float brightness;
};

template <int kChannels>
__device__ __forceinline__ void fill_from_code(const uint8_t* code, const Shape& shape, int top,
                                               int left, uint32_t* pixels) {
  float sums[kChannels][1][kStripWidth] = {};
  decode_tile(code, shape, top, left, shared_memory() + kPixelTileWords, sums);
#pragma unroll
  for (int x = 0; x < kStripWidth; ++x) {
    uint32_t word = 0;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) word |= round_to_pixel(sums[c][0][x]) << 8 * c;
    pixels[strip_row<1>() * kPixelPitch + strip_column() + x] = word;
  }
}

// A warp reads a row. Positions beyond the image repeat its edge, so that no load is conditional.
// Without `data` the tile is black.
template <int kChannels>
__device__ __forceinline__ void fill_from_image(const Images& image, const Shape& shape, int top,
                                                int left, uint32_t* pixels) {
  static_assert(kTileSide == kWarpSize);
  constexpr int kRows = kTileSide / kBatchWarps;
  const int x = threadIdx.x % kWarpSize, first_y = threadIdx.x / kWarpSize * kRows;
  uint32_t words[kRows] = {};
  if (image.data) {
    const uint8_t* column =
        image.data + min(left + x, static_cast<int>(shape.width) - 1) * image.column_stride;
#pragma unroll
    for (int y = 0; y < kRows; ++y) {
      const int row = min(top + first_y + y, static_cast<int>(shape.height) - 1);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const uint32_t pixel = column[row * image.row_stride + c * image.channel_stride];
        words[y] |= pixel << 8 * c;
      }
    }
  }
#pragma unroll
  for (int y = 0; y < kRows; ++y) pixels[(first_y + y) * kPixelPitch + x] = words[y];
}

__device__ __forceinline__ float tile_pixel(const uint32_t* pixels, int y, int x, int channel) {
  return byte_to_float((y | x) < 0 ? 0 : pixels[y * kPixelPitch + x], channel);
}

__device__ __forceinline__ float blend(float first, float second, float share) {
  return fmaf(share, second - first, first);
}

template <OutputType kType>
__device__ __forceinline__ auto output_value(float pixel, float scale, float bias) {
  if constexpr (kType == OutputType::kUint8) {
    return static_cast<uint8_t>(round_to_pixel(pixel));
  } else {
    const float value = fmaf(fminf(fmaxf(pixel, 0.0f), 255.0f), scale, bias);
    if constexpr (kType == OutputType::kFloat32) {
      return value;
    } else {
      return kType == OutputType::kBFloat16 ? round_to_bfloat16(value) : round_to_float16(value);
    }
  }
}

// Lanes take adjacent elements of a channels-last row, so that stores coalesce, and warps take
// rows. What depends on the column is computed once for all of a thread's rows.
template <int kChannels, OutputType kType>
__device__ __forceinline__ void write_outputs(const BatchParams& params, int64_t image,
                                              const View& view, const uint32_t* pixels) {
  const Axis &rows = view.rows, &columns = view.columns;
  const int out_width = static_cast<int>(params.out_width);
  const int row_elements = out_width * kChannels;
  const int begin = (view.flip ? out_width - columns.end() : columns.begin()) * kChannels;
  const int end = (view.flip ? out_width - columns.begin() : columns.end()) * kChannels;
  const int first_row = rows.begin() + threadIdx.x / kWarpSize;
  using Output = decltype(output_value<kType>(0, 0, 0));
  Output* first_out_row =
      static_cast<Output*>(params.out) + (image * params.out_height + first_row) * row_elements;

  for (int element = begin + threadIdx.x % kWarpSize; element < end; element += kWarpSize) {
    const int channel = element % kChannels;
    const int column = view.flip ? out_width - 1 - element / kChannels : element / kChannels;
    const float scale = params.scale[channel], bias = params.bias[channel];
    Output* target = first_out_row + element;
    const auto store_next = [&](float pixel) {
      *target = output_value<kType>(pixel * view.brightness, scale, bias);
      target += kBatchWarps * row_elements;
    };

    if (!rows.resized() && !columns.resized()) {
      const int x = columns.locate(column);
#pragma unroll 4
      for (int row = first_row; row < rows.end(); row += kBatchWarps) {
        store_next(tile_pixel(pixels, rows.locate(row), x, channel));
      }
      continue;
    }
    const Taps x = columns.taps(column);
    const auto along_row = [&](int y) {
      return blend(tile_pixel(pixels, y, x.first, channel),
                   tile_pixel(pixels, y, x.second, channel), x.share);
    };
#pragma unroll 1
    for (int row = first_row; row < rows.end(); row += kBatchWarps) {
      const Taps y = rows.taps(row);
      store_next(blend(along_row(y.first), along_row(y.second), y.share));
    }
  }
}

template <int kChannels>
__global__ void __launch_bounds__(kBatchThreads)
    batch_kernel(const __grid_constant__ BatchArguments arguments) {
  const BatchParams& params = arguments.params;
  const Shape& shape = params.shape;
  const int height = static_cast<int>(shape.height), width = static_cast<int>(shape.width);
  const BlockTile tile = block_tile(arguments.tiling);

  const int64_t position = params.index[tile.image];
  const Crop crop = params.crops ? params.crops[tile.image] : Crop{0, 0, height, width, 0};
  const View view = {
      Axis(crop.top, crop.height, height, static_cast<int>(params.out_height), tile.row),
      Axis(crop.left, crop.width, width, static_cast<int>(params.out_width), tile.column),
      crop.flip != 0, params.brightness ? params.brightness[tile.image] : 1.0f};
  const bool owns_outputs =
      view.rows.begin() < view.rows.end() && view.columns.begin() < view.columns.end();
  const bool writes_label = tile.row == 0 && tile.column == 0;
  if (!owns_outputs && !writes_label) return;

  const Source source = find_source(params, position);
  if (writes_label && threadIdx.x == 0) {
    params.labels[tile.image] = source.label;
    params.kinds[tile.image] = source.kind;
  }
  if (!owns_outputs) return;

  uint32_t* pixels = reinterpret_cast<uint32_t*>(shared_memory());  // [kTileSide][kPixelPitch]
  const int top = view.rows.origin(), left = view.columns.origin();
  if (source.kind == Kind::kCoded) {
    fill_from_code<kChannels>(source.data, shape, top, left, pixels);
  } else {
    Images image =
        source.kind == Kind::kNew ? params.new_images : Images{{}, 1, 0, height * width, width, 1};
    image.data = source.data;
    fill_from_image<kChannels>(image, shape, top, left, pixels);
  }
  __syncthreads();  // the tile's pixels are written

  switch (params.out_type) {
    case OutputType::kUint8:
      return write_outputs<kChannels, OutputType::kUint8>(params, tile.image, view, pixels);
    case OutputType::kFloat32:
      return write_outputs<kChannels, OutputType::kFloat32>(params, tile.image, view, pixels);
    case OutputType::kBFloat16:
      return write_outputs<kChannels, OutputType::kBFloat16>(params, tile.image, view, pixels);
    case OutputType::kFloat16:
      return write_outputs<kChannels, OutputType::kFloat16>(params, tile.image, view, pixels);
  }
}

}  // namespace

void batch(const BatchParams& params, const Launch& launch) {
  void (*const by_channels[kMaxChannels])(BatchArguments) = {batch_kernel<1>, batch_kernel<2>,
                                                             batch_kernel<3>, batch_kernel<4>};
  for_each_grid(plan_batch(params), params.count, current_device(),
                [&](const Grid& grid, const Tiling& tiling) {
                  launch_kernel("batch", by_channels[params.shape.channels - 1], grid,
                                launch.stream, BatchArguments{params, tiling});
                });
}

}  // namespace tdmer::cuda
