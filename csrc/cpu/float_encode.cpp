// One float tensor's code. tdmer/ops/_twin_float.py defines the steps and their names.
#include <math.h>

#include "cpu/float_blocks.h"
#include "cpu/normal_equations.h"
#include "cpu/products.h"
#include "float_math.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

Matrix take_matrix(int rows, int columns, Scratch& scratch) {
  rows = round_up(rows, kTileRows), columns = round_up(columns, kLanes);
  return {scratch.take<float>(int64_t{rows} * columns), rows, columns};
}

// Rows that are a large power of two apart would compete for a few sets of the cache.
int spread(int columns) {
  columns = round_up(columns, kLanes);
  return columns % 64 ? columns : columns + 16;
}

void copy(Matrix from, Matrix to) { memcpy(to.data, from.data, from.size() * sizeof(float)); }

TDMER_INLINE float dot(const float* a, const float* b, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) sum += load<Floats>(a + i) * load<Floats>(b + i);
  return sum_lanes(sum);
}

TDMER_INLINE void scale_into(const float* from, float gain, float* to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load<Floats>(from + i) * gain);
}

// Each row of `from`, at unit norm, replaces that of `to` unless it has vanished.
void take_unit_rows(Matrix from, Matrix to) {
  for (int r = 0; r < from.rows; ++r) {
    const float squares = dot(from[r], from[r], from.columns);
    if (can_normalise(squares)) scale_into(from[r], 1 / sqrtf(squares), to[r], from.columns);
  }
}

struct ShortMode {
  Matrix factor, previous, best, target, gram;

  ShortMode(int rank, int size, Scratch& scratch)
      : factor(take_matrix(rank, size, scratch)),
        previous(take_matrix(rank, size, scratch)),
        best(take_matrix(rank, size, scratch)),
        target(take_matrix(rank, size, scratch)),
        gram(take_matrix(rank, rank, scratch)) {}

  void start(const float* columns, int stride, int rank, int size) const {
    for (int r = 0; r < rank; ++r) memcpy(factor[r], columns + r * stride, size * sizeof(float));
    copy(factor, previous);
    copy(factor, best);
  }

  void extrapolate(float momentum) const {
    for (int i = 0; i < factor.size(); i += kLanes) {
      const Floats fitted = load<Floats>(factor.data + i);
      store(target.data + i, fitted + momentum * (fitted - load<Floats>(previous.data + i)));
      store(previous.data + i, fitted);
    }
    if (momentum != 0) take_unit_rows(target, factor);
  }
};

// Every matrix is padded with zeros, and the components that pad the rank stay zero.
class Fit {
 public:
  Fit(const Unfolding& modes, int rank, Scratch& scratch)
      : modes_(modes),
        rank_(rank),
        width_(round_up(modes.a.size, kLanes)),
        x_(take_matrix(modes.pairs(), spread(width_), scratch)),
        moments_(
            take_matrix(modes.uses_moments() ? modes.pairs() : 0, spread(modes.pairs()), scratch)),
        a_(take_matrix(rank, spread(width_), scratch)),
        b_(rank, modes.b.size, scratch),
        c_(rank, modes.c.size, scratch),
        long_gram_(take_matrix(rank, rank, scratch)),
        gains_(take_matrix(1, rank, scratch)),
        pairs_(take_with_slack(scratch)),
        mixer_(take_with_slack(scratch)),
        projected_(take_with_slack(scratch)),
        equations_(round_up(rank, kTileRows), scratch),
        end_(scratch.take<char>(0)) {}

  // Returns whether the tensor is finite. If it is not, zeros take its place.
  bool read(const Tensors& tensors, int64_t number) {
    char* const small = reinterpret_cast<char*>(b_.factor.data);
    memset(small, 0, end_ - small);
    const int pairs = modes_.pairs(), bytes = value_bytes(tensors.type);
    for (int m = 0; m < pairs; ++m) store(x_[m] + width_ - kLanes, Floats{});
    memset(x_[pairs], 0, (x_.rows - pairs) * x_.columns * sizeof(float));

    const uint8_t* const data = tensors.data + number * tensors.tensor_stride * bytes;
    Axis outer{modes_.b.size, modes_.b.stride}, rows{modes_.c.size, modes_.c.stride};
    merge(outer, rows);
    for (int i = 0; i < outer.size; ++i) {
      read_block(data + i * outer.stride * bytes, tensors.type, rows,
                 {modes_.a.size, modes_.a.stride}, x_[i * rows.size], x_.columns);
    }

    const uint32_t peak = peak_bits();
    if (peak >= kInfinityBits) memset(x_.data, 0, x_.size() * sizeof(float));
    scale_ = scale_of(peak);
    const float shrink = 1 / scale_;
    double total = 0;
    for (int m = 0; m < x_.rows; m += kTileRows) {
      Floats sums[kTileRows] = {};
      for (int l = 0; l < width_; l += kLanes) {
        TDMER_UNROLL
        for (int i = 0; i < kTileRows; ++i) {
          const Floats value = load<Floats>(x_[m + i] + l) * shrink;
          store(x_[m + i] + l, value);
          sums[i] += value * value;
        }
      }
      total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    total_ = total > 0 ? total : 1;
    return peak < kInfinityBits;
  }

  // Leaves the best b and c.
  Progress fit_short_modes(const Recipe& recipe, float tolerance) {
    if (modes_.uses_moments()) compute_moments();
    const int stride = modes_.b.size + modes_.c.size;
    b_.start(recipe.start, stride, rank_, modes_.b.size);
    c_.start(recipe.start + modes_.b.size, stride, rank_, modes_.c.size);
    for (Progress progress;;) {
      const float ridge = progress.ridge(recipe);
      compute_mixer(ridge);
      if (progress.record(project(), ridge)) copy(b_.factor, b_.best), copy(c_.factor, c_.best);
      if (progress.is_done(recipe, tolerance)) {
        copy(b_.best, b_.factor), copy(c_.best, c_.factor);
        return progress;
      }
      refit(ridge);
      b_.extrapolate(progress.momentum(recipe));
      c_.extrapolate(progress.momentum(recipe));
    }
  }

  // Leaves the factors as the code holds them.
  void write_code(float ridge, uint8_t* out) const {
    for (int r = 0; r < rank_; ++r) {
      snap_column(b_.factor[r], modes_.b.size);
      snap_column(c_.factor[r], modes_.c.size);
    }
    compute_mixer(ridge);
    compute_long_factor();
    for (int r = 0; r < rank_; ++r, out += kWeightBytes + modes_.column_values()) {
      uint8_t* const columns = out + kWeightBytes;
      const float peaks = pack_column(b_.factor[r], modes_.b.size, columns + modes_.b.place) *
                          pack_column(c_.factor[r], modes_.c.size, columns + modes_.c.place);
      const uint32_t weight = weight_rounded_up(peak_of(a_[r], width_) * peaks * scale_);
      out[0] = weight & 0xff, out[1] = weight >> 8;
      const float peak = float_of_bits(weight << 16) / scale_ / peaks;
      round_column(a_[r], modes_.a.size, peak, columns + modes_.a.place);
    }
  }

  float error() const { return sqrt(squared_residual(x_, pairs_, a_, rank_, width_) / total_); }

 private:
  // A slice of b's may be read or written a vector past its end.
  Matrix take_with_slack(Scratch& scratch) const {
    const Matrix matrix = take_matrix(rank_, modes_.pairs(), scratch);
    scratch.take<float>(kLanes);
    return matrix;
  }

  // The bits of the largest magnitude. As integers, those of NaN are larger than infinity's.
  uint32_t peak_bits() const {
    Ints peak{};
    for (int m = 0; m < modes_.pairs(); ++m) {
      for (int l = 0; l < width_; l += kLanes) peak = max(load<Ints>(x_[m] + l) & 0x7fffffff, peak);
    }
    int32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = max<int32_t>(peak[lane], largest);
    return largest;
  }

  void compute_moments() const {
    multiply_transposed(x_, x_, width_, Part::kUpper, moments_);
    for (int i = 0; i < moments_.rows; ++i) {
      for (int j = 0; j < i; ++j) moments_[i][j] = moments_[j][i];
      for (int j = moments_.rows; j < moments_.columns; ++j) moments_[i][j] = 0;
    }
  }

  void compute_mixer(float ridge) const {
    const int b_size = modes_.b.size, c_size = modes_.c.size;
    for (int r = 0; r < rank_; ++r) {
      for (int p = 0; p < b_size; ++p) {
        scale_into(c_.factor[r], b_.factor[r][p], pairs_[r] + p * c_size, c_size);
      }
    }
    compute_gram(b_.factor, b_.gram);
    compute_gram(c_.factor, c_.gram);
    copy(pairs_, mixer_);
    equations_.solve(b_.gram, c_.gram, ridge, mixer_);
  }

  void compute_long_factor() const { multiply(mixer_, x_, modes_.pairs(), width_, a_); }

  // Computes a's products with x and with itself, and returns the loss.
  float project() const {
    if (modes_.uses_moments()) {
      multiply(mixer_, moments_, modes_.pairs(), projected_.columns, projected_);
      multiply_transposed(projected_, mixer_, mixer_.columns, Part::kUpper, long_gram_);
    } else {
      compute_long_factor();
      multiply_transposed(a_, x_, width_, Part::kWhole, projected_);
      multiply_transposed(a_, a_, width_, Part::kUpper, long_gram_);
    }
    double explained = 0;
    for (int r = 0; r < rank_; ++r) explained += dot(projected_[r], pairs_[r], pairs_.columns);
    return 1 - explained / total_;
  }

  void refit(float ridge) const {
    float* const gains = gains_.data;
    for (int r = 0; r < rank_; ++r) {
      const float squares = long_gram_[r][r];
      gains[r] = squares > kNegligible * float(total_) ? 1 / sqrtf(squares) : 0;
    }
    for (int r = 0; r < rank_; ++r) {
      for (int s = 0; s < long_gram_.columns; s += kLanes) {
        store(long_gram_[r] + s,
              load<Floats>(long_gram_[r] + s) * load<Floats>(gains + s) * gains[r]);
      }
    }
    const float shrink = 1 / sqrtf(total_);
    for (int r = 0; r < rank_; ++r) aim_b(r, gains[r] * shrink);
    equations_.solve(long_gram_, c_.gram, ridge, b_.target);
    take_unit_rows(b_.target, b_.factor);
    compute_gram(b_.factor, b_.gram);
    for (int r = 0; r < rank_; ++r) aim_c(r, gains[r] * shrink);
    equations_.solve(long_gram_, b_.gram, ridge, c_.target);
    take_unit_rows(c_.target, c_.factor);
  }

  // The right-hand side for b. The zeros that pad c cancel what is read past a slice.
  TDMER_INLINE void aim_b(int r, float gain) const {
    const int b_size = modes_.b.size, c_size = modes_.c.size;
    for (int p = 0; p < b_size; p += 4) {
      Floats sums[4] = {};
      for (int q = 0; q < c_size; q += kLanes) {
        const Floats c = load<Floats>(c_.factor[r] + q);
        TDMER_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (p + i < b_size) sums[i] += c * load<Floats>(projected_[r] + (p + i) * c_size + q);
        }
      }
      store(b_.target[r] + p, sum_lanes(sums) * gain);
    }
  }

  TDMER_INLINE void aim_c(int r, float gain) const {
    const int b_size = modes_.b.size, c_size = modes_.c.size;
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int q = 0; q < c_size; q += kLanes) {
      Floats sum{};
      for (int p = 0; p < b_size; ++p) {
        sum += b_.factor[r][p] * load<Floats>(projected_[r] + p * c_size + q);
      }
      store(c_.target[r] + q, lanes < c_size - q ? sum * gain : Floats{});
    }
  }

  const Unfolding modes_;
  const int rank_, width_;
  const Matrix x_;        // [pairs][long mode], divided by scale_
  const Matrix moments_;  // [pairs][pairs]
  const Matrix a_;
  const ShortMode b_, c_;  // read() clears everything from here to end_
  const Matrix long_gram_, gains_;
  const Matrix pairs_, mixer_, projected_;  // [R][pairs]
  const NormalEquations equations_;
  char* const end_;
  float scale_ = 1;
  double total_ = 1;
};

}  // namespace

int64_t float_encode_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  Fit(unfold(shape), shape.rank, scratch);
  return scratch.used();
}

void float_encode(const FloatEncodeParams& params, int64_t number, void* memory) {
  const Shape& shape = params.shape;
  Scratch scratch(memory);
  Fit fit(unfold(shape, params.tensors), shape.rank, scratch);
  const bool is_finite = fit.read(params.tensors, number);
  Progress progress = fit.fit_short_modes(params.recipe, params.tolerance);
  float error;
  do {
    fit.write_code(progress.best_ridge(), params.codes + number * code_bytes(shape));
    error = fit.error();
  } while (progress.raise_ridge_if_spoilt(error));
  params.errors[number] = is_finite ? error : float_of_bits(kNanBits);
}

}  // namespace tdmer::cpu::TDMER_ISA
