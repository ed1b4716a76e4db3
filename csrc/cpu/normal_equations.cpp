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

// Stores `sum_lanes` of each row. Eight lanes reduce both rows at once, in the same order.
TDMER_INLINE void store_sums(float* first, float* second, const Floats (&rows)[2][4]) {
#if TDMER_LANES == 8
  Floats folded[4];
  TDMER_UNROLL
  for (int k = 0; k < 4; ++k) {
    folded[k] = shuffle<0, 1, 2, 3, 12, 13, 14, 15>(rows[0][k], rows[1][k]) +
                shuffle<4, 5, 6, 7, 8, 9, 10, 11>(rows[0][k], rows[1][k]);
  }
  const auto paired = [](Floats a, Floats b) {
    return shuffle<0, 8, 1, 9, 4, 12, 5, 13>(a, b) + shuffle<2, 10, 3, 11, 6, 14, 7, 15>(a, b);
  };
  const Floats ab = paired(folded[0], folded[1]), cd = paired(folded[2], folded[3]);
  const Floats sums =
      shuffle<0, 1, 8, 9, 4, 5, 12, 13>(ab, cd) + shuffle<2, 3, 10, 11, 6, 7, 14, 15>(ab, cd);
  store(first, Quad{sums[0], sums[1], sums[2], sums[3]});
  store(second, Quad{sums[4], sums[5], sums[6], sums[7]});
#else
  store(first, sum_lanes(rows[0]));
  store(second, sum_lanes(rows[1]));
#endif
}

// For rows of kVectors, so short that two stay in registers and a loop along them would not pay.
template <int kVectors>
void compute_short_gram(Matrix factor, Matrix gram) {
  constexpr int kColumns = kVectors * kLanes;
  for (int i = 0; i < factor.rows; i += 2) {
    Floats rows[2][kVectors];
    TDMER_UNROLL
    for (int v = 0; v < 2 * kVectors; ++v) {
      rows[v / kVectors][v % kVectors] = load<Floats>(factor[i] + v * kLanes);
    }
    for (int j = i / 4 * 4; j < factor.rows; j += 4) {
      Floats sums[2][4] = {};
      TDMER_UNROLL
      for (int v = 0; v < 4 * kVectors; ++v) {
        const Floats other = load<Floats>(factor.data + j * kColumns + v * kLanes);
        sums[0][v / kVectors] += rows[0][v % kVectors] * other;
        sums[1][v / kVectors] += rows[1][v % kVectors] * other;
      }
      store_sums(gram[i] + j, gram[i + 1] + j, sums);
    }
  }
}

Matrix take_square(int rank, Scratch& scratch) {
  const int columns = round_up(rank, kLanes);
  return {scratch.take<float>(rank * columns), rank, columns};
}

}  // namespace

void compute_gram(Matrix factor, Matrix gram) {
  if (factor.columns == 4 * kLanes) return compute_short_gram<4>(factor, gram);
  if (factor.columns == 2 * kLanes) return compute_short_gram<2>(factor, gram);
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
      store_sums(gram[i] + j, gram[i + 1] + j, sums);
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
