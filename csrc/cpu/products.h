// Matrix products of any size, in blocks that stay in the first cache.
#pragma once

#include "cpu/tiles.h"

namespace tdmer::cpu::TDMER_ISA {

// out = left * right over the first `width` columns, where `right` has `depth` rows.
inline void multiply(Matrix left, Matrix right, int depth, int width, Matrix out) {
  constexpr int kBlockDepth = 256;
  for (int k = 0; k < depth; k += kBlockDepth) {
    for_each_strip(0, width, [&](auto strip) {
      for (int r = 0; r < left.rows; r += kTileRows) {
        Tile<decltype(strip)::kVectors> tile;
        if (k) tile.read(out[r] + strip.first, out.columns);
        tile.add_product(left[r] + k, left.columns, 1, right[k] + strip.first, right.columns,
                         min(kBlockDepth, depth - k));
        tile.write(out[r] + strip.first, out.columns);
      }
    });
  }
}

// The dot products of kRows rows with four others. They are added to `out` unless `first` is 0.
template <int kRows>
TDMER_INLINE void dot_tile(Matrix left, int i, Matrix right, int j, int first, int end,
                           Matrix out) {
  Floats sums[kRows][4] = {};
  for (int x = first; x < end; x += kLanes) {
    Floats rows[kRows];
    TDMER_UNROLL
    for (int row = 0; row < kRows; ++row) rows[row] = load<Floats>(left[i + row] + x);
    TDMER_UNROLL
    for (int other = 0; other < 4; ++other) {
      const Floats values = in_register(load<Floats>(right[j + other] + x));
      TDMER_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][other] += rows[row] * values;
    }
  }
  TDMER_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* const to = out[i + row] + j;
    store(to, first ? sum_lanes(sums[row]) + load<Quad>(to) : sum_lanes(sums[row]));
  }
}

enum class Part { kWhole, kUpper };  // kUpper covers at least the diagonal and all above it

// out = left * right' over the first `width` columns of both.
inline void multiply_transposed(Matrix left, Matrix right, int width, Part part, Matrix out) {
  constexpr int kBlockWidth = 512;
  for (int first = 0; first < width; first += kBlockWidth) {
    const int end = min(first + kBlockWidth, width);
    for (int j = 0; j < right.rows; j += 4) {
      const int rows = part == Part::kUpper ? j + 4 : left.rows;
      int i = 0;
      for (; rows - i == 3 || rows - i > 4; i += 3) dot_tile<3>(left, i, right, j, first, end, out);
      for (; i < rows; i += 2) dot_tile<2>(left, i, right, j, first, end, out);
    }
  }
}

// The sum of the squares of target - left' * right, over the first `width` columns.
inline double squared_residual(Matrix target, Matrix left, Matrix right, int depth, int width) {
  constexpr int kBlockWidth = 24 * kLanes;
  double total = 0;
  for (int first = 0; first < width; first += kBlockWidth) {
    for (int i = 0; i < target.rows; i += kTileRows) {
      Floats sum{};
      for_each_strip(first, min(first + kBlockWidth, width), [&](auto strip) {
        Tile<decltype(strip)::kVectors> tile;
        tile.read(target[i] + strip.first, target.columns);
        tile.template add_product<-1>(left[0] + i, 1, left.columns, right[0] + strip.first,
                                      right.columns, depth);
        Floats squares[kTileRows] = {};
        tile.for_each([&](Floats& value, int row, int) { squares[row] += value * value; });
        sum += (squares[0] + squares[1]) + (squares[2] + squares[3]);
      });
      total += sum_lanes(sum);
    }
  }
  return total;
}

}  // namespace tdmer::cpu::TDMER_ISA
