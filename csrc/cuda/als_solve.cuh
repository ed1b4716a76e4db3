// Solves the normal equations in place, by a left-looking Cholesky factorisation in 4x4 blocks.
#pragma once

#include "cuda/als_state.cuh"

namespace tdmer::cuda {

// A diagonal block of the Cholesky factor L: its lower triangle, with reciprocals on the diagonal.
struct Pivot {
  float l[kQuad][kQuad];

  // Rounding may take a pivot below what the ridge added, which is its exact lower bound.
  __device__ __forceinline__ void factorise(const AlsState& s, int first) {
    float floors[kQuad];
    load_floats(s.floors + first, floors);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      load_floats(s.system + (first + i) * s.pitch + first, l[i]);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        float value = l[i][j];
#pragma unroll
        for (int k = 0; k < j; ++k) value = fmaf(-l[i][k], l[j][k], value);
        l[i][j] = j < i ? value * l[j][j] : rsqrtf(fmaxf(value, floors[i]));
      }
    }
  }

  // x becomes x L^-T.
  __device__ __forceinline__ void substitute_forward(float (&x)[kQuad]) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
#pragma unroll
      for (int k = 0; k < i; ++k) x[i] = fmaf(-x[k], l[i][k], x[i]);
      x[i] *= l[i][i];
    }
  }

  // x becomes x L^-1.
  __device__ __forceinline__ void substitute_back(float (&x)[kQuad]) const {
#pragma unroll
    for (int i = kQuad - 1; i >= 0; --i) {
#pragma unroll
      for (int k = i + 1; k < kQuad; ++k) x[i] = fmaf(-x[k], l[k][i], x[i]);
      x[i] *= l[i][i];
    }
  }
};

// Takes the finished columns of a row out of its four columns from `first` on.
__device__ __forceinline__ void eliminate(const AlsState& s, int first, float* row) {
  float x[kQuad];
  load_floats(row + first, x);
#pragma unroll 2
  for (int k = 0; k < first; k += kQuad) {
    float finished[kQuad];
    load_floats(row + k, finished);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      float l[kQuad];
      load_floats(s.system + (first + i) * s.pitch + k, l);
#pragma unroll
      for (int j = 0; j < kQuad; ++j) x[i] = fmaf(-finished[j], l[j], x[i]);
    }
  }
  store_quad(row + first, x);
}

__device__ __forceinline__ void substitute_back(const AlsState& s, float* row) {
#pragma unroll 1
  for (int first = s.padded_rank - kQuad; first >= 0; first -= kQuad) {
    float x[kQuad];
    load_floats(row + first, x);
#pragma unroll 2
    for (int k = first + kQuad; k < s.padded_rank; k += kQuad) {
      float solved[kQuad];
      load_floats(row + k, solved);
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        float l[kQuad];
        load_floats(s.system + (k + j) * s.pitch + first, l);
        add_multiple(-solved[j], l, x);
      }
    }
    Pivot pivot;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) load_floats(s.pivots + (first + i) * kQuad, pivot.l[i]);
    pivot.substitute_back(x);
    store_quad(row + first, x);
  }
}

// Replaces the right-hand side in a mode's factor by the solution, and the system by L. A thread
// takes a row. Forward substitution is what the factorisation does to the system's own rows, so
// the factor's rows join them and cost no further barriers.
__device__ __forceinline__ void solve(const AlsState& s, Mode mode) {
  float* factor = s.factor(mode);
  const int size = s.size(mode);
  const auto for_each_row = [&](int first_system_row, auto work) {
    s.for_each(size + s.padded_rank - first_system_row, [&](int i) {
      work(i < size ? factor + i * s.pitch : s.system + (i - size + first_system_row) * s.pitch);
    });
  };

#pragma unroll 1
  for (int first = 0; first < s.padded_rank; first += kQuad) {
    if (first > 0) for_each_row(first, [&](float* row) { eliminate(s, first, row); });
    __syncthreads();  // these four columns are up to date in every row

    Pivot pivot;
    pivot.factorise(s, first);  // in every thread, which is quicker than another barrier
    if (threadIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) store_quad(s.pivots + (first + i) * kQuad, pivot.l[i]);
    }
    for_each_row(first + kQuad, [&](float* row) {
      float x[kQuad];
      load_floats(row + first, x);
      pivot.substitute_forward(x);
      store_quad(row + first, x);
    });
    __syncthreads();  // these four columns of L are final
  }

  s.for_each(size, [&](int i) { substitute_back(s, factor + i * s.pitch); });
  __syncthreads();  // the factor is solved, and the system may be overwritten
}

}  // namespace tdmer::cuda
