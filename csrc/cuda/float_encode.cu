// Codes of float tensors in one launch, a block taking one tensor at a time.
// tdmer/ops/_twin_float.py defines the steps and their names.
#include "cuda/code.cuh"
#include "cuda/float_algebra.cuh"
#include "cuda/float_encode_plan.h"
#include "cuda/floats.cuh"
#include "cuda/launch.cuh"
#include "cuda/ops.h"

namespace tdmer::cuda {
namespace {

static_assert(kPartialFloats * sizeof(float) >= kFitWarps * sizeof(double));

struct FloatEncodeArguments {
  FloatEncodeParams params;
  Unfolding modes;
  FloatEncodePlan plan;
  float* workspace;
};

// Every thread holds the same scalars, so all take the same branches.
class Fit {
 public:
  __device__ __forceinline__ explicit Fit(const FloatEncodeArguments& arguments)
      : arguments_(arguments), modes_(arguments.modes) {}

  // Returns whether the tensor is finite. If it is not, zeros take its place.
  __device__ __forceinline__ bool read(int64_t number) {
    const Tensors& tensors = arguments_.params.tensors;
    const Matrix x = at(kX);
    const bool is_along = modes_.a.stride <= modes_.c.stride;  // so that reads coalesce
    uint32_t peak = 0;
    for_each(x.size(), [&](int i) {
      const int m = is_along ? i / x.columns : i % x.rows;
      const int l = is_along ? i % x.columns : i / x.rows;
      const int64_t place = number * tensors.tensor_stride + l * modes_.a.stride +
                            m / modes_.c.size * modes_.b.stride +
                            m % modes_.c.size * modes_.c.stride;
      const float value = m < modes_.pairs() && l < modes_.a.size ? read_float(tensors, place) : 0;
      x[m][l] = value;
      peak = max(peak, __float_as_uint(value) & 0x7fffffffu);  // NaN's bits are the largest
    });
    peak = block_reduce(peak, reinterpret_cast<uint32_t*>(shared_memory()),
                        [](uint32_t a, uint32_t b) { return max(a, b); });
    const bool is_finite = peak < kInfinityBits;
    scale_ = scale_of(peak);
    const float shrink = 1 / scale_;
    double total = 0;
    for_each(x.size(), [&](int i) {
      const float value = is_finite ? x.data[i] * shrink : 0;
      x.data[i] = value;
      total += value * value;
    });
    total = block_sum(total);
    total_ = total > 0 ? total : 1;
    return is_finite;
  }

  // Leaves the best b and c.
  __device__ __forceinline__ Progress fit_short_modes() const {
    const Recipe& recipe = arguments_.params.recipe;
    if (modes_.uses_moments()) multiply_transposed<true>(at(kX), at(kX), at(kMoments));
    start(kB, recipe.start, modes_.b.size);
    start(kC, recipe.start + modes_.b.size, modes_.c.size);
    for (Progress progress;;) {
      const float ridge = progress.ridge(recipe);
      compute_mixer(ridge);
      if (progress.record(project(), ridge)) copy(kFactor, kBest);
      if (progress.is_done(recipe, arguments_.params.tolerance)) {
        copy(kBest, kFactor);
        return progress;
      }
      refit(ridge);
      extrapolate(kB, progress.momentum(recipe));
      extrapolate(kC, progress.momentum(recipe));
    }
  }

  // Leaves the factors as the code holds them.
  __device__ __forceinline__ void write(float ridge, int64_t number) const {
    const FloatEncodeParams& params = arguments_.params;
    const int code_bytes = kWeightBytes + modes_.column_values();
    const auto component = [&](int r) { return params.codes + (number * rank() + r) * code_bytes; };
    for_each<kWarpSize>(rank(), [&](int r) {
      float *const b = at(kB)[r], *const c = at(kC)[r];
      round_column(b, modes_.b, largest_magnitude(b, modes_.b.size), component(r));
      round_column(c, modes_.c, largest_magnitude(c, modes_.c.size), component(r));
    });
    compute_mixer(ridge);
    multiply(at(kMixer), at(kX), at(kA));
    for_each<kWarpSize>(rank(), [&](int r) {
      float *const a = at(kA)[r], *const b = at(kB)[r], *const c = at(kC)[r];
      const float peaks = largest_magnitude(b, modes_.b.size) * largest_magnitude(c, modes_.c.size);
      const uint32_t weight =
          weight_rounded_up(largest_magnitude(a, modes_.a.size) * peaks * scale_);
      if (lane_index() == 0) store_weight(weight, component(r));
      round_column(a, modes_.a, float_of_bits(weight << 16) / scale_ / peaks, component(r));
    });
  }

  __device__ __forceinline__ float error() const {
    return sqrtf(float(block_sum(squared_residual(at(kX), at(kPairs), at(kA)))) / total_);
  }

 private:
  __device__ __forceinline__ int rank() const { return arguments_.params.shape.rank; }

  __device__ __forceinline__ Matrix at(int buffer) const {
    const Placement& place = arguments_.plan.buffers[buffer];
    float* const own =
        arguments_.workspace + int64_t{blockIdx.x} * arguments_.plan.workspace_floats;
    return {(place.is_shared ? shared_memory() : own) + place.offset, place.rows, place.columns};
  }

  static __device__ __forceinline__ double block_sum(double value) {
    return block_reduce(value, reinterpret_cast<double*>(shared_memory()),
                        [](double a, double b) { return a + b; });
  }

  static __device__ __forceinline__ void round_column(float* column, const Mode& mode, float peak,
                                                      uint8_t* component) {
    const float per_unit = level_scale(peak), step = peak / kLevels;
#pragma unroll 1
    for (int i = lane_index(); i < mode.size; i += kWarpSize) {
      const float level = rintf(fminf(fmaxf(column[i] * per_unit, -kLevels), kLevels));
      component[kWeightBytes + mode.place + i] = level_byte(level);
      column[i] = level * step;
    }
  }

  __device__ __forceinline__ void start(int mode, const float* columns, int size) const {
    const int stride = modes_.b.size + modes_.c.size;
    fill_matrix(at(mode), [&](int r, int i) {
      const float value = r < rank() && i < size ? columns[r * stride + i] : 0;
      return at(mode + kPrevious)[r][i] = at(mode + kBest)[r][i] = value;
    });
  }

  __device__ __forceinline__ void copy(Role from, Role to) const {
    for_each(max(at(kB).size(), at(kC).size()), [&](int i) {
      if (i < at(kB).size()) at(kB + to).data[i] = at(kB + from).data[i];
      if (i < at(kC).size()) at(kC + to).data[i] = at(kC + from).data[i];
    });
  }

  // Each row of the target, at unit norm, replaces that of the factor unless it has vanished.
  __device__ __forceinline__ void take_unit_rows(int mode) const {
    const Matrix target = at(mode + kTarget), factor = at(mode);
    for_each<kWarpSize>(rank(), [&](int r) {
      const float squares = squared_norm(target[r], target.columns);
      if (!can_normalise(squares)) return;
      const float gain = 1 / sqrtf(squares);
      for (int i = lane_index(); i < target.columns; i += kWarpSize)
        factor[r][i] = target[r][i] * gain;
    });
  }

  __device__ __forceinline__ void extrapolate(int mode, float momentum) const {
    const Matrix factor = at(mode), previous = at(mode + kPrevious), target = at(mode + kTarget);
    for_each(factor.size(), [&](int i) {
      target.data[i] = fmaf(momentum, factor.data[i] - previous.data[i], factor.data[i]);
      previous.data[i] = factor.data[i];
    });
    take_unit_rows(mode);
  }

  __device__ __forceinline__ void compute_gram(int mode) const {
    const Matrix factor = at(mode);
    fill_matrix(at(mode + kGram), [&](int r, int s) {
      float sum = 0, own[4], other[4];
#pragma unroll 1
      for (int i = 0; i < factor.columns; i += 4) {
        load_floats(factor[r] + i, own);
        load_floats(factor[s] + i, other);
#pragma unroll
        for (int k = 0; k < 4; ++k) sum = fmaf(own[k], other[k], sum);
      }
      return sum;
    });
  }

  __device__ __forceinline__ void solve_with(int first, int second, float ridge, int target) const {
    const Matrix system = at(kSystem);
    for_each(system.size(),
             [&](int i) { system.data[i] = at(first).data[i] * at(second).data[i]; });
    solve(system, at(kInversePivots).data, ridge, at(target));
  }

  __device__ __forceinline__ void compute_mixer(float ridge) const {
    fill_matrix(at(kMixer), [&](int r, int m) {
      const int p = m / modes_.c.size, q = m % modes_.c.size;
      return at(kPairs)[r][m] = m < modes_.pairs() ? at(kB)[r][p] * at(kC)[r][q] : 0;
    });
    compute_gram(kB);
    compute_gram(kC);
    solve_with(kB + kGram, kC + kGram, ridge, kMixer);
  }

  // Computes a's products with x and with itself, and returns the loss.
  __device__ __forceinline__ float project() const {
    if (modes_.uses_moments()) {
      multiply(at(kMixer), at(kMoments), at(kProjected));
      multiply_transposed<true>(at(kProjected), at(kMixer), at(kLongGram));
    } else {
      multiply(at(kMixer), at(kX), at(kA));
      multiply_transposed<false>(at(kA), at(kX), at(kProjected));
      multiply_transposed<true>(at(kA), at(kA), at(kLongGram));
    }
    const Matrix projected = at(kProjected), pairs = at(kPairs);
    float explained = 0;
    for (int i = threadIdx.x; i < pairs.size(); i += kFitThreads) {
      explained = fmaf(projected.data[i], pairs.data[i], explained);
    }
    return float(total_ - block_sum(explained)) / total_;
  }

  // The right-hand side for one short mode, whose slices are `step` apart in a row of `projected`.
  __device__ __forceinline__ void aim(int mode, int size, int step, int other, int other_size,
                                      int other_step) const {
    const float shrink = 1 / sqrtf(total_);
    fill_matrix(at(mode + kTarget), [&](int r, int i) {
      if (i >= size) return 0.0f;
      const float *const slice = at(kProjected)[r] + i * step, *const weights = at(other)[r];
      float sum = 0;
#pragma unroll 1
      for (int k = 0; k < other_size; ++k) sum = fmaf(slice[k * other_step], weights[k], sum);
      return sum * at(kGains).data[r] * shrink;
    });
  }

  __device__ __forceinline__ void refit(float ridge) const {
    const Matrix gram = at(kLongGram);
    float* const gains = at(kGains).data;
    for_each(gram.rows, [&](int r) {
      gains[r] = gram[r][r] > kNegligible * total_ ? 1 / sqrtf(gram[r][r]) : 0;
    });
    fill_matrix(gram, [&](int r, int s) { return gram[r][s] * gains[r] * gains[s]; });
    aim(kB, modes_.b.size, modes_.c.size, kC, modes_.c.size, 1);
    solve_with(kLongGram, kC + kGram, ridge, kB + kTarget);
    take_unit_rows(kB);
    compute_gram(kB);
    aim(kC, modes_.c.size, 1, kB, modes_.b.size, modes_.c.size);
    solve_with(kLongGram, kB + kGram, ridge, kC + kTarget);
    take_unit_rows(kC);
  }

  const FloatEncodeArguments& arguments_;
  const Unfolding& modes_;
  float scale_ = 1, total_ = 1;  // x is the tensor divided by scale_, and total_ its sum of squares
};

__global__ void __launch_bounds__(kFitThreads, 2)
    float_encode_kernel(const __grid_constant__ FloatEncodeArguments arguments) {
  const FloatEncodeParams& params = arguments.params;
  for (int64_t number = blockIdx.x; number < params.tensors.count; number += gridDim.x) {
    Fit fit(arguments);
    const bool is_finite = fit.read(number);
    Progress progress = fit.fit_short_modes();
    float error;
    do {
      fit.write(progress.best_ridge(), number);
      error = fit.error();
    } while (progress.raise_ridge_if_spoilt(error));
    if (threadIdx.x == 0) params.errors[number] = is_finite ? error : float_of_bits(kNanBits);
  }
}

}  // namespace

int64_t float_encode_workspace_bytes(const Shape& shape, int64_t count) {
  return plan_float_encode(shape, count, current_device()).workspace_bytes();
}

void float_encode(const FloatEncodeParams& params, const Launch& launch) {
  const FloatEncodePlan plan =
      plan_float_encode(params.shape, params.tensors.count, current_device());
  const FloatEncodeArguments arguments{params, unfold(params.shape, params.tensors), plan,
                                       static_cast<float*>(launch.workspace)};
  launch_kernel("float_encode", float_encode_kernel,
                Grid{plan.blocks, kFitThreads, 4 * plan.shared_floats}, launch.stream, arguments);
}

}  // namespace tdmer::cuda
