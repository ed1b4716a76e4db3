// A batch of float tensors. Each is a matrix, I by J·K or with channels last J·K by I, and a block
// writes one tile of it. A warp takes eight rows, and its lanes take adjacent columns.
#include <algorithm>

#include "cuda/batch_source.cuh"
#include "cuda/code.cuh"
#include "cuda/floats.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

constexpr int kThreads = 256, kSide = 64, kStaged = 32;  // components in shared memory at a time
constexpr int kRows = kSide * kWarpSize / kThreads, kColumns = kSide / kWarpSize;  // of a thread
constexpr int kSharedBytes = 2 * kStaged * kSide * sizeof(float);

struct FloatBatchArguments {
  FloatBatchParams params;
  int rows, columns, tiles_across, tiles;  // of one tensor
};

// Every lane of the warp must call it, with the same position. A new tensor's source has no data.
__device__ __forceinline__ Source find_tensor(const FloatBatchParams& params, int64_t position) {
  constexpr Source kInvalid = {Kind::kInvalid, -1, nullptr};
  if (position < 0) return kInvalid;
  if (position >= params.stored) {
    const int64_t slot = position - params.stored;
    if (slot >= params.new_tensors.count) return kInvalid;
    return {Kind::kNew, params.new_labels[slot], nullptr};
  }
  const int64_t found = find_class(params.classes, params.class_count, position);
  if (found < 0) return kInvalid;
  const ClassRow row = params.classes[found];
  if (row.first < 0 || row.raw_count < 0) return kInvalid;

  const Shape& shape = params.shape;
  const int64_t slot = position - row.first;
  const bool is_raw = slot < row.raw_count;
  const uint8_t* data =
      is_raw
          ? arena_item(params, row.raw_offset, slot,
                       2 * shape.channels * shape.height * shape.width)
          : arena_item(params, row.coded_offset, slot - row.raw_count,
                       shape.rank * (kWeightBytes + shape.channels + shape.height + shape.width));
  if (!data) return kInvalid;
  return {is_raw ? Kind::kRaw : Kind::kCoded, row.label, data};
}

// Adds the tile at (top, left) to `sums`. Shared memory holds [component][rows, then columns].
__device__ __forceinline__ void reconstruct_tile(const FloatBatchArguments& arguments,
                                                 const uint8_t* code, int top, int left,
                                                 float (&sums)[kColumns][kRows]) {
  const Shape& shape = arguments.params.shape;
  const int channels = shape.channels, height = shape.height, width = shape.width;
  const int rank = shape.rank, component_bytes = kWeightBytes + channels + height + width;
  float* const staged = shared_memory();

  // A thread always stages the same row or column.
  const int entry = threadIdx.x % (2 * kSide);
  const bool is_row = entry < kSide, is_pair = is_row == arguments.params.channels_last;
  const int place = is_row ? min(top + entry, arguments.rows - 1)
                           : min(left + entry - kSide, arguments.columns - 1);
  const int first = is_pair ? channels + place / width : place;
  const int second = channels + height + place % width;

  for (int done = 0; done < rank; done += kStaged) {
    const int count = min(kStaged, rank - done);
    __syncthreads();  // the previous components are no longer read
    for (int r = threadIdx.x / (2 * kSide); r < count; r += kThreads / (2 * kSide)) {
      const uint8_t* const component = code + (done + r) * component_bytes;
      const uint8_t* const levels = component + kWeightBytes;
      const float gain =
          is_pair ? (levels[second] - kZeroPoint) * (1 / (kLevels * kLevels))
                  : __uint_as_float(uint32_t{load_weight(component)} << 16) * (1 / kLevels);
      staged[r * 2 * kSide + entry] = (levels[first] - kZeroPoint) * gain;
    }
    __syncthreads();  // the components are staged
    for (int r = 0; r < count; ++r) {
      const float* const values = staged + r * 2 * kSide;
      float rows[kRows];
      load_floats(values + threadIdx.x / kWarpSize * kRows, rows);
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        add_multiple(values[kSide + j * kWarpSize + lane_index()], rows, sums[j]);
      }
    }
  }
}

__device__ __forceinline__ float read_value(const FloatBatchParams& params, const Source& source,
                                            int64_t position, int row, int column) {
  const int width = params.shape.width, pairs = params.shape.height * width;
  const int i = params.channels_last ? column : row, pair = params.channels_last ? row : column;
  if (source.kind == Kind::kRaw) {
    return float16_to_float(load_weight(source.data + 2 * (i * pairs + pair)));  // at any alignment
  }
  const Tensors& tensors = params.new_tensors;
  return read_float(tensors, (position - params.stored) * tensors.tensor_stride +
                                 i * tensors.strides[0] + pair / width * tensors.strides[1] +
                                 pair % width * tensors.strides[2]);
}

__global__ void __launch_bounds__(kThreads, 2)
    float_batch_kernel(const __grid_constant__ FloatBatchArguments arguments) {
  const FloatBatchParams& params = arguments.params;
  for (int64_t item = blockIdx.x; item < params.count * arguments.tiles; item += gridDim.x) {
    const int64_t number = item / arguments.tiles, position = params.index[number];
    const int tile = item - number * arguments.tiles;
    const int top = tile / arguments.tiles_across * kSide;
    const int left = tile % arguments.tiles_across * kSide;
    const Source source = find_tensor(params, position);
    if (tile == 0 && threadIdx.x == 0) {
      params.labels[number] = source.label, params.kinds[number] = source.kind;
    }

    float sums[kColumns][kRows] = {};
    if (source.kind == Kind::kCoded) reconstruct_tile(arguments, source.data, top, left, sums);
    const bool is_copied = source.kind == Kind::kRaw || source.kind == Kind::kNew;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int row = top + threadIdx.x / kWarpSize * kRows + i / kColumns;
      const int column = left + i % kColumns * kWarpSize + lane_index();
      if (row >= arguments.rows || column >= arguments.columns) continue;
      const float value = is_copied ? read_value(params, source, position, row, column)
                                    : sums[i % kColumns][i / kColumns];
      write_float(params.out, params.out_type,
                  (number * arguments.rows + row) * arguments.columns + column, value);
    }
  }
}

}  // namespace

void float_batch(const FloatBatchParams& params, const Launch& launch) {
  int rows = params.shape.channels, columns = params.shape.height * params.shape.width;
  if (params.channels_last) std::swap(rows, columns);
  const int across = (columns + kSide - 1) / kSide, tiles = (rows + kSide - 1) / kSide * across;
  const int blocks = std::min<int64_t>(params.count * tiles, current_device().max_blocks);
  launch_kernel("float_batch", float_batch_kernel, Grid{blocks, kThreads, kSharedBytes},
                launch.stream, FloatBatchArguments{params, rows, columns, across, tiles});
}

}  // namespace tdmer::cuda
