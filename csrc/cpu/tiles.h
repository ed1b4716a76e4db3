// Register tiles of kTileRows rows by a strip of a few vectors, for float matrix products.
#pragma once

#include "cpu/simd.h"

namespace tdmer::cpu::TDMER_ISA {

constexpr int kTileRows = 4;
constexpr int kStripVectors = kLanes == 16 ? 4 : 3;

// Row-major, with the rows a multiple of kTileRows and the columns a multiple of kLanes.
struct Matrix {
  float* data;
  int rows, columns;

  float* operator[](int row) const { return data + row * columns; }
  int size() const { return rows * columns; }
};

template <int kCount>
struct Strip {
  static constexpr int kVectors = kCount;
  static constexpr int kWidth = kCount * kLanes;
  int first;  // column
};

// Covers the columns with strips. One vector is too few to hide the multiplier's latency, so the
// last two strips share what remains.
template <class Visit>
TDMER_INLINE void for_each_strip(int first, int columns, Visit visit) {
  while (first < columns) {
    const int remaining = (columns - first) / kLanes;
    const int vectors = remaining == kStripVectors + 1 ? 2 : min(remaining, kStripVectors);
    if (vectors == kStripVectors) {
      visit(Strip<kStripVectors>{first});
    } else if (vectors == 3) {
      visit(Strip<3>{first});
    } else if (vectors == 2) {
      visit(Strip<2>{first});
    } else {
      visit(Strip<1>{first});
    }
    first += vectors * kLanes;
  }
}

template <int kVectors>
struct Tile {
  Floats at[kTileRows][kVectors] = {};

  template <class Visit>
  TDMER_INLINE void for_each(Visit visit) {
    TDMER_UNROLL
    for (int i = 0; i < kTileRows * kVectors; ++i) {
      visit(at[i / kVectors][i % kVectors], i / kVectors, i % kVectors * kLanes);
    }
  }

  TDMER_INLINE void read(const float* from, int stride) {
    for_each([&](Floats& value, int row, int x) { value = load<Floats>(from + row * stride + x); });
  }

  TDMER_INLINE void write(float* to, int stride) {
    for_each([&](Floats& value, int row, int x) { store(to + row * stride + x, value); });
  }

  // Adds kSign * left * right, where left(i, k) is left[i * row_step + k * depth_step].
  template <int kSign = 1>
  TDMER_INLINE void add_product(const float* left, int64_t row_step, int64_t depth_step,
                                const float* right, int64_t right_stride, int depth) {
    for (int k = 0; k < depth; ++k, left += depth_step, right += right_stride) {
      Floats row[kVectors];
      TDMER_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load<Floats>(right + v * kLanes);
      TDMER_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const Floats factor = splat(left[i * row_step]);
        TDMER_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          at[i][v] = kSign > 0 ? at[i][v] + factor * row[v] : at[i][v] - factor * row[v];
        }
      }
    }
  }

  TDMER_INLINE void subtract_row(int to, float factor, int from) {
    TDMER_UNROLL
    for (int v = 0; v < kVectors; ++v) at[to][v] -= factor * at[from][v];
  }
};

}  // namespace tdmer::cpu::TDMER_ISA
