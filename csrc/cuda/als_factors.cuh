// What happens to the factors between solves: starting, balancing, extrapolating and rounding.
#pragma once

#include "cuda/als_state.cuh"
#include "cuda/code.cuh"

namespace tdmer::cuda {

// Sets the factors and `previous` to the recipe's start times `scale`.
__device__ __forceinline__ void start_factors(const AlsState& s, const float* start, float scale) {
  s.for_each(s.factor_rows * s.padded_rank, [&](unsigned i) {
    const int r = i / s.factor_rows, row = i % s.factor_rows;
    const int mode = s.mode_of_row(row), place = row - s.first_row(mode);
    const bool is_padding = r >= s.rank || place >= s.size(mode);
    const float value =
        is_padding ? 0.0f : start[r * s.entries() + s.first_entry(mode) + place] * scale;
    s.factors[row * s.pitch + r] = s.previous[row * s.pitch + r] = value;
  });
  __syncthreads();  // the start is written
}

// Folds each column of modes [first_mode, first_mode + modes) into its entry of `statistics`.
template <typename Fold>
__device__ __forceinline__ void fold_columns(const AlsState& s, int first_mode, int modes,
                                             Fold fold) {
  // Backwards, so that if some threads take a second column it is one of a's short ones.
  s.for_each(modes * s.padded_rank, [&](unsigned i) {
    const int mode = first_mode + modes - 1 - i / s.padded_rank, r = i % s.padded_rank;
    const float* column = s.factor(mode) + r;
    float result = 0.0f;
#pragma unroll 2
    for (int row = 0; row < s.padded_size(mode); row += kQuad) {
#pragma unroll
      for (int k = 0; k < kQuad; ++k) result = fold(result, column[(row + k) * s.pitch]);
    }
    s.statistics[mode * s.padded_rank + r] = result;
  });
  __syncthreads();  // the statistics are written
}

__device__ __forceinline__ void find_peaks(const AlsState& s, int first_mode, int modes) {
  fold_columns(s, first_mode, modes, [](float peak, float x) { return fmaxf(peak, fabsf(x)); });
}

// Gives each component's three columns one norm, or zeroes them if one has vanished, then moves
// on by `momentum` times the change since the previous sweep.
__device__ __forceinline__ void balance_and_extrapolate(const AlsState& s, float momentum) {
  fold_columns(s, kModeA, kModes, [](float sum, float x) { return fmaf(x, x, sum); });

  s.for_each(s.padded_rank, [&](int r) {
    float* column = s.statistics + r;
    const float a = column[0], b = column[s.padded_rank], c = column[2 * s.padded_rank];
    const bool alive = a > kNegligible && b > kNegligible && c > kNegligible;
    const float balanced = cbrtf(a * b * c);
    const auto gain = [&](float square) {
      return alive ? balanced * rsqrtf(balanced * square) : 0.0f;
    };
    column[0] = gain(a), column[s.padded_rank] = gain(b), column[2 * s.padded_rank] = gain(c);
  });
  __syncthreads();  // the squared norms have become gains

  s.for_each(s.factor_rows * s.rank_quads, [&](unsigned i) {
    const int row = i / s.rank_quads, column = i % s.rank_quads * kQuad;
    const int at = row * s.pitch + column;
    float fitted[kQuad], gains[kQuad], moved[kQuad];
    load_floats(s.factors + at, fitted);
    load_floats(s.previous + at, moved);
    load_floats(s.statistics + s.mode_of_row(row) * s.padded_rank + column, gains);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      fitted[j] *= gains[j];
      moved[j] = fmaf(momentum, fitted[j] - moved[j], fitted[j]);
    }
    store_quad(s.previous + at, fitted);
    store_quad(s.factors + at, moved);
  });
  __syncthreads();  // the factors are ready for the next sweep
}

// Moves a factor to the nearest values that a code can hold.
__device__ __forceinline__ void snap(const AlsState& s, Mode mode) {
  find_peaks(s, mode, 1);
  s.for_each(s.size(mode) * s.padded_rank, [&](unsigned i) {
    const int r = i % s.padded_rank;
    const float peak = s.statistics[mode * s.padded_rank + r];
    float& value = s.factor(mode)[i / s.padded_rank * s.pitch + r];
    value = rintf(value * level_scale(peak)) * (peak * (1.0f / kLevels));
  });
  __syncthreads();  // the factor is rounded
}

__device__ __forceinline__ void write_factors(const AlsState& s, float* out) {
  s.for_each(s.rank * s.entries(), [&](unsigned i) {
    out[i] = s.factors[s.row_of_entry(i % s.entries()) * s.pitch + i / s.entries()];
  });
}

// Packs the factors into `code`, and leaves in their place what a decoder reads from it: the
// levels of b and c, and those of a times the weight.
__device__ __forceinline__ void write_code(const AlsState& s, uint8_t* code) {
  find_peaks(s, kModeA, kModes);
  s.for_each(s.rank * s.entries(), [&](unsigned i) {
    const int r = i / s.entries(), entry = i % s.entries(), row = s.row_of_entry(entry);
    const float* peaks = s.statistics + r;
    uint8_t* component = code + r * (kWeightBytes + s.entries());
    float& value = s.factors[row * s.pitch + r];
    value = rintf(value * level_scale(peaks[s.mode_of_row(row) * s.padded_rank]));
    component[kWeightBytes + entry] = level_byte(value);
    if (entry < s.channels) {
      const uint16_t weight = weight_bits(peaks[0], peaks[s.padded_rank], peaks[2 * s.padded_rank]);
      if (entry == 0) store_weight(weight, component);
      value *= decoding_weight(weight);
    }
  });
  __syncthreads();  // the factors have become levels
}

}  // namespace tdmer::cuda
