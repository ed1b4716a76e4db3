// The R×R systems of ALS. Square matrices here are read only on and above the diagonal.
#pragma once

#include "cpu/kernels.h"
#include "cpu/tiles.h"

namespace tdmer::cpu::TDMER_ISA {

// The dot products of the factor's rows.
void compute_gram(Matrix factor, Matrix gram);

class NormalEquations {
 public:
  NormalEquations(int rank, Scratch& scratch);

  // Replaces `target` with the solution of (first .* second + damping) x = target.
  void solve(Matrix first, Matrix second, float ridge, Matrix target) const;

 private:
  void factorize(Matrix first, Matrix second, float ridge) const;

  // The system is U' D U, with U of unit diagonal.
  Matrix scaled_;  // D U
  Matrix upper_;   // U
  float* inverse_pivots_;
};

}  // namespace tdmer::cpu::TDMER_ISA
