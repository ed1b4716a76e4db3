// The 36 small matrix products of a block of tiles, and the layout of the weights that they read.
#pragma once

#include "cpu/winograd_tiles.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// With sixteen lanes, a narrow layer would wait for its broadcasts. It broadcasts two inputs at
// once instead, and keeps two sums for each output: one in its own lane and one in its neighbour's.
template <int kChannels>
constexpr int kPack = kLanes == 16 && kChannels <= 32 ? 2 : 1;

template <int kChannels>
constexpr int kVectors = kChannels == kLanes              ? 1
                         : kLanes == 16 && kChannels > 32 ? 4
                                                          : 2;

template <int kChannels>
constexpr int64_t kWeightStride = point_stride(kChannels, kChannels);

template <int kCount>
TDMER_INLINE Floats broadcast(const float* values) {
  typedef uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  if constexpr (kCount == 1) return splat(*values);
  return (Floats)(load<uint64_t>(values) + Pairs{});
}

template <class V>
TDMER_INLINE V swap_neighbours(V x) {
  if constexpr (sizeof x == 64) {
    return shuffle<1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14>(x, x);
  }
  return x;  // narrower vectors are never packed
}

// Where the [outputs][3][3][inputs] weights keep an entry of the products' matrix. The transposed
// convolution, which gives the maps' gradient, swaps inputs with outputs and reverses the taps.
template <int kChannels>
TDMER_INLINE int weight_at(int row, int column, int tap, bool transposed) {
  constexpr int kOdd = kPack<kChannels> - 1;
  const int input = (row & ~kOdd) + (column & kOdd), output = column ^ (row & kOdd);
  return transposed ? (input * 9 + 8 - tap) * kChannels + output
                    : (output * 9 + tap) * kChannels + input;
}

// G: three taps to the six points.
TDMER_INLINE void taps_to_points(Floats a, Floats b, Floats c, Floats (&y)[kPatch]) {
  const Floats even = a * (1 / 24.0f) + c * (1 / 6.0f);
  y[0] = a * 0.25f;
  y[1] = (a + c + b) * (-1 / 6.0f);
  y[2] = (a + c - b) * (-1 / 6.0f);
  y[3] = even + b * (1 / 12.0f);
  y[4] = even - b * (1 / 12.0f);
  y[5] = c;
}

// Gᵀ: the gradient of the six points to that of three taps.
TDMER_INLINE void points_to_taps(const Floats (&x)[kPatch], Floats& a, Floats& b, Floats& c) {
  const Floats sum1 = (x[1] + x[2]) * (1 / 6.0f), sum2 = x[3] + x[4];
  a = x[0] * 0.25f - sum1 + sum2 * (1 / 24.0f);
  b = (x[2] - x[1]) * (1 / 6.0f) + (x[3] - x[4]) * (1 / 12.0f);
  c = x[5] - sum1 + sum2 * (1 / 6.0f);
}

template <int kChannels>
__attribute__((noinline)) void pack_weights(const float* weights, bool transposed, float* points) {
  for (int entry = 0; entry < kChannels * kChannels; entry += kLanes) {
    float taps[9][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* first = weights + weight_at<kChannels>(entry / kChannels,
                                                          entry % kChannels + lane, 0, transposed);
      for (int tap = 0; tap < 9; ++tap) {
        taps[tap][lane] = first[(transposed ? -tap : tap) * kChannels];
      }
    }
    Floats half[3][kPatch], row[kPatch];
    for (int j = 0; j < 3; ++j) {
      const auto tap = [&](int i) { return load<Floats>(taps[3 * i + j]); };
      taps_to_points(tap(0), tap(1), tap(2), half[j]);
    }
    for (int i = 0; i < kPatch; ++i) {
      taps_to_points(half[0][i], half[1][i], half[2][i], row);
      for (int j = 0; j < kPatch; ++j) {
        store(points + (i * kPatch + j) * kWeightStride<kChannels> + entry, row[j]);
      }
    }
  }
}

// The transpose of pack_weights, for the weights' gradient.
template <int kChannels>
__attribute__((noinline)) void unpack_weights(const float* points, bool transposed,
                                              float* weights) {
  for (int entry = 0; entry < kChannels * kChannels; entry += kLanes) {
    Floats half[3][kPatch], row[kPatch], taps[9];
    for (int i = 0; i < kPatch; ++i) {
      for (int j = 0; j < kPatch; ++j) {
        row[j] = load<Floats>(points + (i * kPatch + j) * kWeightStride<kChannels> + entry);
      }
      points_to_taps(row, half[0][i], half[1][i], half[2][i]);
    }
    for (int j = 0; j < 3; ++j) points_to_taps(half[j], taps[j], taps[3 + j], taps[6 + j]);
    for (int lane = 0; lane < kLanes; ++lane) {
      float* first = weights + weight_at<kChannels>(entry / kChannels, entry % kChannels + lane, 0,
                                                    transposed);
      for (int tap = 0; tap < 9; ++tap) {
        first[(transposed ? -tap : tap) * kChannels] = taps[tap][lane];
      }
    }
  }
}

// Fetches the lines that the next block will be the first to touch, a few between any two pieces of
// arithmetic. A burst would stall.
struct Lookahead {
  static constexpr int kMostMaps = 6, kLine = 64;

  TDMER_INLINE void fetch(int lines) {
    for (int i = 0; i < count; ++i) {
      for (int line = 0; line < lines; ++line) {
        __builtin_prefetch((void*)(uintptr_t(maps[i]) + offset + line * kLine), 0, 2);
      }
    }
    offset += lines * kLine;
  }

  const float* maps[kMostMaps];
  int count;
  int64_t offset;
};

// For each point: out (tiles × channels) = in (tiles × channels) · weights. It may compute up to
// the next multiple of twelve rows.
template <int kChannels, int kTiles>
__attribute__((noinline)) void multiply(const float* in, const float* weights, float* out,
                                        int tiles, Lookahead ahead) {
  constexpr int kP = kPack<kChannels>, kV = kVectors<kChannels>;
  constexpr int kRows = kLanes == 16 ? 24 / (kP * kV) : 6;
  constexpr int kLines = (kRows * kV * kLanes + kPoints - 1) / kPoints;
  for (int point = 0; point < kPoints; ++point) {
    for (int column = 0; column < kChannels; column += kV * kLanes) {
      _Pragma("GCC unroll 1") for (int row = 0; row < tiles; row += kRows) {
        const int64_t corner = point * point_stride(kTiles, kChannels) + row * kChannels;
        const float *values = in + corner,
                    *line = weights + point * kWeightStride<kChannels> + column;
        ahead.fetch(kLines);
        Floats sums[kRows][kP][kV] = {};
        _Pragma("GCC unroll 2") for (int d = 0; d < kChannels;
                                     d += kP, values += kP, line += kP * kChannels) {
          Floats factors[kP][kV];
          TDMER_UNROLL
          for (int k = 0; k < kP * kV; ++k) {
            factors[k / kV][k % kV] = load<Floats>(line + k / kV * kChannels + k % kV * kLanes);
          }
          TDMER_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Floats value = broadcast<kP>(values + r * kChannels);
            TDMER_UNROLL
            for (int k = 0; k < kP * kV; ++k) {
              sums[r][k / kV][k % kV] += value * factors[k / kV][k % kV];
            }
          }
        }
        TDMER_UNROLL
        for (int r = 0; r < kRows; ++r) {
          TDMER_UNROLL
          for (int v = 0; v < kV; ++v) {
            if constexpr (kP == 2) sums[r][0][v] += swap_neighbours(sums[r][1][v]);
            store(out + corner + r * kChannels + column + v * kLanes, sums[r][0][v]);
          }
        }
      }
    }
  }
}

// For each point: totals += leftᵀ · right, over the tiles, in the layout of the packed weights.
template <int kChannels, int kTiles>
__attribute__((noinline)) void accumulate(const float* left, const float* right, float* totals,
                                          int tiles, Lookahead ahead) {
  constexpr int kP = kPack<kChannels>, kV = kVectors<kChannels>;
  constexpr int kRows = kLanes == 16 ? 16 / kV : 4;
  constexpr int kPieces = kPoints * (kChannels / kRows) * (kChannels / (kV * kLanes));
  constexpr int kLines = (kTiles * kChannels + kPieces - 1) / kPieces;
  for (int point = 0; point < kPoints; ++point) {
    for (int column = 0; column < kChannels; column += kV * kLanes) {
      _Pragma("GCC unroll 1") for (int row = 0; row < kChannels; row += kRows) {
        float* const corner = totals + point * kWeightStride<kChannels> + row * kChannels + column;
        const int64_t start = point * point_stride(kTiles, kChannels);
        const float *values = left + start + row, *line = right + start + column;
        ahead.fetch(kLines);
        Floats sums[kRows][kV] = {};
        _Pragma("GCC unroll 2") for (int d = 0; d < tiles;
                                     ++d, values += kChannels, line += kChannels) {
          Floats factors[kP][kV];
          TDMER_UNROLL
          for (int v = 0; v < kV; ++v) {
            factors[0][v] = load<Floats>(line + v * kLanes);
            if constexpr (kP == 2) factors[1][v] = swap_neighbours(factors[0][v]);
          }
          TDMER_UNROLL
          for (int r = 0; r < kRows; r += kP) {
            const Floats value = broadcast<kP>(values + r);
            TDMER_UNROLL
            for (int k = 0; k < kP * kV; ++k) {
              sums[r + k / kV][k % kV] += value * factors[k / kV][k % kV];
            }
          }
        }
        TDMER_UNROLL
        for (int k = 0; k < kRows * kV; ++k) {
          float* const total = corner + k / kV * kChannels + k % kV * kLanes;
          store(total, load<Floats>(total) + sums[k / kV][k % kV]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tdmer::cpu::TDMER_ISA
