// BatchNorm's arithmetic on whole channels, between the kernels' passes. Built for the baseline.
#include "cpu/residual_chain.h"

#include <algorithm>
#include <cmath>

namespace tdmer::cpu {
namespace {

double pixels_of(const MapShape& shape) { return double(shape.count) * shape.height * shape.width; }

void find_statistics(const MapShape& shape, const Unit& unit, const double* moments,
                     const Normalisation& norm) {
  const int64_t channels = shape.channels;
  const double pixels = pixels_of(shape);
  for (int64_t c = 0; c < channels; ++c) {
    double mean = 0, inverse = 1;
    if (norm.training) {
      mean = moments[c] / pixels;
      const double variance = std::max(moments[channels + c] / pixels - mean * mean, 0.0);
      inverse = 1 / std::sqrt(variance + norm.epsilon);
      unit.running_mean[c] += norm.momentum * (mean - unit.running_mean[c]);
      unit.running_variance[c] +=
          norm.momentum * (variance * pixels / (pixels - 1) - unit.running_variance[c]);
    } else if (unit.scale) {
      mean = unit.running_mean[c];
      inverse = 1 / std::sqrt(unit.running_variance[c] + norm.epsilon);
    }
    const double scale = unit.scale ? unit.scale[c] * inverse : 1;
    unit.statistics[c] = scale;
    unit.statistics[channels + c] = (unit.shift ? unit.shift[c] : 0) - mean * scale;
    unit.statistics[2 * channels + c] = mean;
    unit.statistics[3 * channels + c] = inverse;
  }
}

// Fills in the gradients of the scale and the shift, and returns BackwardParams::coefficients.
std::vector<float> find_slopes(const MapShape& shape, const Unit& unit, const double* moments,
                               const UnitGradients& gradients) {
  const int64_t channels = shape.channels;
  std::vector<float> coefficients(3 * channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double scale = unit.statistics[c], mean = unit.statistics[2 * channels + c],
                 inverse = unit.statistics[3 * channels + c];
    const double of_shift = moments[c],
                 of_scale = (moments[channels + c] - mean * of_shift) * inverse;
    const double slope = -scale * inverse * of_scale / pixels_of(shape);
    gradients.shift[c] = of_shift;
    gradients.scale[c] = of_scale;
    coefficients[c] = scale;
    coefficients[channels + c] = slope;
    coefficients[2 * channels + c] = -scale * of_shift / pixels_of(shape) - slope * mean;
  }
  return coefficients;
}

Activation activation_of(const Unit& unit, const float* shortcut = nullptr) {
  return {unit.maps, unit.statistics, shortcut, unit.kept};
}

}  // namespace

void chain_forward(const Convolver& convolver, const std::vector<Unit>& units,
                   const float* shortcut, const Normalisation& norm) {
  const MapShape& shape = convolver.shape();
  const double* moments = norm.training ? convolver.measure(units[0].maps) : nullptr;
  for (size_t i = 0; i < units.size(); ++i) {
    const Unit &unit = units[i], next = i + 1 < units.size() ? units[i + 1] : Unit{};
    find_statistics(shape, unit, moments, norm);
    const Activation in = activation_of(unit, unit.kept ? shortcut : nullptr);
    moments = convolver.forward({shape, in, next.weights, nullptr, next.maps}, norm.training);
    if (unit.kept) shortcut = unit.kept;
  }
}

void chain_backward(const Convolver& convolver, const std::vector<Unit>& units,
                    const std::vector<UnitGradients>& gradients, const float* out_gradient,
                    float* outer, float* inner) {
  const MapShape& shape = convolver.shape();
  const auto gradient_at = [&](const Unit& unit) { return unit.kept ? outer : inner; };
  const double* moments = convolver.backward(
      {shape, activation_of(units.back()), nullptr, nullptr, out_gradient, nullptr, nullptr, outer},
      nullptr);
  for (size_t i = units.size() - 1; i > 0; --i) {
    const Unit &unit = units[i], &before = units[i - 1];
    const std::vector<float> slopes = find_slopes(shape, unit, moments, gradients[i]);
    moments = convolver.backward(
        {shape, activation_of(before), unit.weights, unit.maps, gradient_at(unit), slopes.data(),
         before.kept ? outer : nullptr, gradient_at(before)},
        gradients[i].weights);
  }
  const std::vector<float> slopes = find_slopes(shape, units[0], moments, gradients[0]);
  convolver.combine(gradient_at(units[0]), units[0].maps, slopes.data(), gradient_at(units[0]));
}

}  // namespace tdmer::cpu
