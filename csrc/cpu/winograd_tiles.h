// Winograd's F(4×4, 3×3) at the points 0, ±1, ±2 and infinity: between pixels and points.
#pragma once

#include "cpu/convolution.h"
#include "cpu/simd.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

constexpr int kTile = 4, kPatch = 6, kPoints = kPatch * kPatch;

// Floats between a block's points. The extra cache line spreads them over the cache's sets.
constexpr int64_t point_stride(int64_t rows, int64_t channels) { return rows * channels + 16; }

inline int64_t tiles_along(int64_t side) { return (side + kTile - 1) / kTile; }

// Walks over all images' tiles in the order of memory.
struct Cursor {
  Cursor(const MapShape& shape, int64_t first_image)
      : height(shape.height), width(shape.width), image(first_image) {}
  void advance() {
    if ((left += kTile) < width) return;
    left = 0;
    if ((top += kTile) < height) return;
    top = 0;
    ++image;
  }
  bool has_row(int row) const { return uint64_t(top + row) < uint64_t(height); }
  bool has_column(int column) const { return uint64_t(left + column) < uint64_t(width); }
  int64_t pixel(int row, int column) const {
    return (image * height + top + row) * width + left + column;
  }

  int64_t height, width, image, top = 0, left = 0;
};

// Bᵀ: six neighbouring pixels to the six points.
TDMER_INLINE void to_points(const Floats (&x)[kPatch], Floats (&y)[kPatch]) {
  const Floats even1 = x[4] - 4.0f * x[2], odd1 = x[3] - 4.0f * x[1];
  const Floats even2 = x[4] - x[2], odd2 = x[3] - x[1];
  y[0] = 4.0f * (x[0] - x[2]) + even2;
  y[1] = even1 + odd1;
  y[2] = even1 - odd1;
  y[3] = even2 + 2.0f * odd2;
  y[4] = even2 - 2.0f * odd2;
  y[5] = (x[5] - x[3]) - 4.0f * odd2;
}

// A: the gradient of four outputs to that of the six points.
TDMER_INLINE void to_points(const Floats (&x)[kTile], Floats (&y)[kPatch]) {
  const Floats even1 = x[0] + x[2], odd1 = x[1] + x[3];
  const Floats even2 = x[0] + 4.0f * x[2], odd2 = x[1] + 4.0f * x[3];
  y[0] = x[0];
  y[1] = even1 + odd1;
  y[2] = even1 - odd1;
  y[3] = even2 + 2.0f * odd2;
  y[4] = even2 - 2.0f * odd2;
  y[5] = x[3];
}

// Aᵀ: the six points to four outputs.
TDMER_INLINE void from_points(const Floats (&x)[kPatch], Floats (&y)[kTile]) {
  const Floats sum1 = x[1] + x[2], gap1 = x[1] - x[2], sum2 = x[3] + x[4], gap2 = x[3] - x[4];
  y[0] = x[0] + sum1 + sum2;
  y[1] = gap1 + 2.0f * gap2;
  y[2] = sum1 + 4.0f * sum2;
  y[3] = gap1 + 8.0f * gap2 + x[5];
}

// The square of kSide pixels around each tile, black outside the image, to its points. Values come
// from source(offset in the maps, channel, whether the row is one of the tile's own).
template <int kChannels, int kTiles, int kSide, class Source>
__attribute__((noinline)) void gather(Cursor at, int tiles, const Source source, float* points) {
  constexpr int kMargin = (kSide - kTile) / 2, kRing = 8;
  constexpr int64_t kStride = point_stride(kTiles, kChannels);
  // Transformed columns. A tile shares its first 2·kMargin with its left neighbour.
  Floats ring[kChannels / kLanes][kRing][kPatch];
  const int64_t line_floats = at.width * kChannels;
  for (int tile = 0; tile < tiles; ++tile, at.advance(), points += kChannels) {
    for (int j = tile && at.left ? 2 * kMargin : 0; j < kSide; ++j) {
      const int64_t top = at.pixel(-kMargin, j - kMargin) * kChannels;
      for (int v = 0; v < kChannels / kLanes; ++v) {
        Floats line[kSide] = {}, column[kPatch] = {};
        if (at.has_column(j - kMargin)) {
          TDMER_UNROLL
          for (int i = 0; i < kSide; ++i) {
            if (i != kMargin && !at.has_row(i - kMargin)) continue;
            const bool is_own = kMargin <= i && i < kMargin + kTile;
            line[i] = source(top + i * line_floats + v * kLanes, v * kLanes, is_own);
          }
          to_points(line, column);
        }
        TDMER_UNROLL
        for (int i = 0; i < kPatch; ++i) ring[v][(at.left + j) & (kRing - 1)][i] = column[i];
      }
    }
    const int first = at.left & kTile;
    for (int v = 0; v < kChannels / kLanes; ++v) {
      const auto *near = ring[v] + first, *far = ring[v] + (first ^ kTile);
      for (int i = 0; i < kPatch; ++i) {
        Floats line[kSide], row[kPatch];
        TDMER_UNROLL
        for (int j = 0; j < kSide; ++j) line[j] = j < kTile ? near[j][i] : far[j - kTile][i];
        to_points(line, row);
        TDMER_UNROLL
        for (int j = 0; j < kPatch; ++j) {
          store(points + (i * kPatch + j) * kStride + v * kLanes, row[j]);
        }
      }
    }
  }
}

// Two sums over a channel's pixels, which a sink may add to.
struct Moments {
  Floats first, second;
};

// Adds to the [2][channels] totals, which may be null.
TDMER_INLINE void add_moments(double* totals, int channels, int channel, const Moments& moments) {
  for (int lane = 0; totals && lane < kLanes; ++lane) {
    totals[channel + lane] += moments.first[lane];
    totals[channels + channel + lane] += moments.second[lane];
  }
}

// Points to pixels, which go to sink(offset in the maps, channel, value, moments).
template <int kChannels, int kTiles, class Sink>
__attribute__((noinline)) void scatter(Cursor at, int tiles, const float* points, const Sink sink,
                                       double* totals) {
  constexpr int64_t kStride = point_stride(kTiles, kChannels);
  Moments moments[kChannels / kLanes] = {};
  for (int tile = 0; tile < tiles; ++tile, at.advance(), points += kChannels) {
    const int64_t columns = at.width - at.left;
    for (int v = 0; v < kChannels / kLanes; ++v) {
      Floats half[kTile][kPatch];
      TDMER_UNROLL
      for (int j = 0; j < kPatch; ++j) {
        Floats line[kPatch], column[kTile];
        TDMER_UNROLL
        for (int i = 0; i < kPatch; ++i) {
          line[i] = load<Floats>(points + (i * kPatch + j) * kStride + v * kLanes);
        }
        from_points(line, column);
        TDMER_UNROLL
        for (int i = 0; i < kTile; ++i) half[i][j] = column[i];
      }
      Moments sums = moments[v];
      TDMER_UNROLL
      for (int i = 0; i < kTile; ++i) {
        if (!at.has_row(i)) break;
        const int64_t row = at.pixel(i, 0) * kChannels + v * kLanes;
        Floats pixels[kTile];
        from_points(half[i], pixels);
        TDMER_UNROLL
        for (int j = 0; j < kTile; ++j) {
          if (j < columns) sink(row + j * kChannels, v * kLanes, pixels[j], sums);
        }
      }
      moments[v] = sums;
    }
  }
  for (int v = 0; v < kChannels / kLanes; ++v) {
    add_moments(totals, kChannels, v * kLanes, moments[v]);
  }
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
