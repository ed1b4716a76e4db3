// One stage of a ResNet, forward and backward, with a single pass over the maps per layer.
//
// Unit i computes a[i] = ReLU(BatchNorm(maps[i]) + shortcut), where maps[i] is the convolution of
// a[i - 1]. The caller gives maps[0]. The last unit and every second one before it end a block:
// they keep their activation, and their shortcut is a[i - 2]. Unit 1 takes the caller's shortcut
// instead, and unit 0 has none.
#pragma once

#include <vector>

#include "cpu/convolution.h"

namespace tdmer::cpu {

struct Unit {
  const float* weights;  // null for unit 0
  // Without a scale there is no BatchNorm, and the shift is a bias, or null.
  const float *scale, *shift;
  float *running_mean, *running_variance;
  float* maps;
  float* kept;        // null unless the unit ends a block
  float* statistics;  // [4][channels]: Activation::coefficients, the mean and 1 / deviation
};

struct Normalisation {
  bool training;  // use the batch's statistics, and move the running ones toward them
  double momentum, epsilon;
};

struct UnitGradients {
  float *weights, *scale, *shift;
};

void chain_forward(const Convolver&, const std::vector<Unit>&, const float* shortcut,
                   const Normalisation&);

// After a forward pass in training. The gradient of maps[0] is left in `outer` if unit 0 ends a
// block. Otherwise it is left in `inner`, and `outer` has that of the shortcut.
void chain_backward(const Convolver&, const std::vector<Unit>&, const std::vector<UnitGradients>&,
                    const float* out_gradient, float* outer, float* inner);

}  // namespace tdmer::cpu
