#include "cpu/normal_equations.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

// Solves U' y = x in place for one strip of columns.
template <int kVectors>
TDMER_INLINE void substitute_forward(Matrix upper, float* x, int stride) {
  for (int r = 0; r < upper.rows; r += kTileRows) {
    Tile<kVectors> tile;
    tile.read(x + r * stride, stride);
    tile.template add_product<-1>(upper[0] + r, 1, upper.columns, x, stride, r);
    TDMER_UNROLL
    for (int k = 0; k < kTileRows; ++k) {
      TDMER_UNROLL
      for (int i = k + 1; i < kTileRows; ++i) tile.subtract_row(i, upper[r + k][r + i], k);
    }
    tile.write(x + r * stride, stride);
  }
}

// Solves D U y = x likewise.
template <int kVectors>
TDMER_INLINE void substitute_back(Matrix upper, const float* inverse_pivots, float* x, int stride) {
  for (int r = upper.rows - kTileRows; r >= 0; r -= kTileRows) {
    const int below = r + kTileRows;
    Tile<kVectors> tile;
    tile.read(x + r * stride, stride);
    tile.for_each([&](Floats& value, int i, int) { value *= inverse_pivots[r + i]; });
    tile.template add_product<-1>(upper[r] + below, upper.columns, 1, x + below * stride, stride,
                                  upper.rows - below);
    TDMER_UNROLL
    for (int k = kTileRows - 1; k > 0; --k) {
      TDMER_UNROLL
      for (int i = 0; i < k; ++i) tile.subtract_row(i, upper[r + i][r + k], k);
    }
    tile.write(x + r * stride, stride);
  }
}

Matrix take_square(int rank, Scratch& scratch) {
  const int columns = round_up(rank, kLanes);
  return {scratch.take<float>(rank * columns), rank, columns};
}

}  // namespace

void compute_gram(Matrix factor, Matrix gram) {
  for (int i = 0; i < factor.rows; i += 2) {
    for (int j = i / 4 * 4; j < factor.rows; j += 4) {
      Floats sums[2][4] = {};
      for (int x = 0; x < factor.columns; x += kLanes) {
        const Floats rows[2] = {load<Floats>(factor[i] + x), load<Floats>(factor[i + 1] + x)};
        TDMER_UNROLL
        for (int k = 0; k < 8; ++k) {
          sums[k % 2][k / 2] += rows[k % 2] * load<Floats>(factor[j + k / 2] + x);
        }
      }
      store(gram[i] + j, sum_lanes(sums[0]));
      store(gram[i + 1] + j, sum_lanes(sums[1]));
    }
  }
}

NormalEquations::NormalEquations(int rank, Scratch& scratch)
    : scaled_(take_square(rank, scratch)),
      upper_(take_square(rank, scratch)),
      inverse_pivots_(scratch.take<float>(rank)) {}

void NormalEquations::solve(Matrix first, Matrix second, float ridge, Matrix target) const {
  factorize(first, second, ridge);
  const Matrix upper = upper_;
  for_each_strip(0, target.columns, [&](auto strip) {
    constexpr int kVectors = decltype(strip)::kVectors;
    substitute_forward<kVectors>(upper, target[0] + strip.first, target.columns);
    substitute_back<kVectors>(upper, inverse_pivots_, target[0] + strip.first, target.columns);
  });
}

// Cholesky without square roots, kTileRows rows at a time. Lanes left of the diagonal hold junk
// that no result reads.
void NormalEquations::factorize(Matrix first, Matrix second, float ridge) const {
  const Matrix scaled = scaled_, upper = upper_;
  const int columns = upper.columns;
  for (int r = 0; r < upper.rows; r += kTileRows) {
    const int start = r / kLanes * kLanes;
    for_each_strip(start, columns, [&](auto strip) {
      Tile<decltype(strip)::kVectors> tile;
      tile.for_each([&](Floats& value, int i, int x) {
        const int at = (r + i) * columns + strip.first + x;
        value = load<Floats>(first.data + at) * load<Floats>(second.data + at);
      });
      tile.template add_product<-1>(upper[0] + r, 1, columns, scaled[0] + strip.first, columns, r);
      tile.write(scaled[r] + strip.first, columns);
    });

    // The block on the diagonal, in scalars, gives the steps that all of these rows then take.
    float block[kTileRows][kTileRows], steps[kTileRows][kTileRows], inverses[kTileRows];
    TDMER_UNROLL
    for (int i = 0; i < kTileRows; ++i) memcpy(block[i], scaled[r + i] + r, sizeof block[i]);
    TDMER_UNROLL
    for (int k = 0; k < kTileRows; ++k) {
      const float damping = kDiagonalGain * first[r + k][r + k] * second[r + k][r + k] + ridge;
      inverses[k] = inverse_pivots_[r + k] = 1 / (max(block[k][k], 0.0f) + damping);
      TDMER_UNROLL
      for (int i = k + 1; i < kTileRows; ++i) {
        steps[k][i] = block[k][i] * inverses[k];
        TDMER_UNROLL
        for (int j = i; j < kTileRows; ++j) block[i][j] -= steps[k][i] * block[k][j];
      }
    }
    for (int x = start; x < columns; x += kLanes) {
      Tile<1> tile;
      tile.read(scaled[r] + x, columns);
      TDMER_UNROLL
      for (int k = 0; k < kTileRows; ++k) {
        TDMER_UNROLL
        for (int i = k + 1; i < kTileRows; ++i) tile.subtract_row(i, steps[k][i], k);
      }
      tile.write(scaled[r] + x, columns);
      tile.for_each([&](Floats& value, int i, int) { value *= inverses[i]; });
      tile.write(upper[r] + x, columns);
    }
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
