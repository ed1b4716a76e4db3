// Runs the convolution and a chain of units on buffers of exactly the promised size. The
// convolution is compared with a direct sum, and the chain's gradient with a finite difference.
// Usage: convolution_driver LEVEL
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/residual_chain.h"

using namespace tdmer::cpu;
using Values = std::vector<float>;

namespace {

constexpr int kThreads = 2, kCentreTap = 4;

Values random_values(size_t count, float middle = 0, float radius = 1) {
  static std::mt19937 generator;
  std::uniform_real_distribution<float> draw(middle - radius, middle + radius);
  Values values(count);
  for (float& value : values) value = draw(generator);
  return values;
}

int64_t size_of(const MapShape& s) { return s.count * s.height * s.width * s.channels; }

// The filters have only their centre taps.
bool convolves(const Convolver& convolver) {
  const MapShape& shape = convolver.shape();
  const int64_t channels = shape.channels;
  const Values maps = random_values(size_of(shape)), gradient = random_values(maps.size());
  const Values bias = random_values(channels);
  Values weights = random_values(9 * channels * channels), slopes(weights.size()), out(maps.size());
  for (size_t i = 0; i < weights.size(); ++i) weights[i] *= i / channels % 9 == kCentreTap;

  const Activation in = {maps.data(), nullptr, nullptr, nullptr};
  convolver.forward({shape, in, weights.data(), bias.data(), out.data()}, false);
  convolver.correlate(maps.data(), gradient.data(), slopes.data());

  for (int64_t i = 0; i < size_of(shape); ++i) {
    out[i] -= bias[i % channels];
    for (int64_t input = 0; input < channels; ++input) {
      const int64_t tap = (i % channels * 9 + kCentreTap) * channels + input;
      out[i] -= maps[i - i % channels + input] * weights[tap];
      slopes[tap] -= maps[i - i % channels + input] * gradient[i];
    }
  }
  for (size_t i = 0; i < slopes.size(); ++i) slopes[i] *= i / channels % 9 == kCentreTap;
  for (const Values& errors : {out, slopes}) {
    for (float error : errors) {
      if (!(std::fabs(error) < 2e-3f)) return false;
    }
  }
  return true;
}

double dot(const float* a, const float* b, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) sum += double(a[i]) * b[i];
  return sum;
}

// Large shifts keep every ReLU open, so that the chain is smooth.
bool chains(const Convolver& convolver, size_t length) {
  const int64_t channels = convolver.shape().channels, size = size_of(convolver.shape());
  std::vector<Values> buffers;
  const auto make = [&](int64_t count, float middle = 0, float radius = 1) {
    return buffers.emplace_back(random_values(count, middle, radius)).data();
  };
  std::vector<Unit> units;
  std::vector<UnitGradients> gradients;
  for (size_t i = 0; i < length; ++i) {
    const auto weights = [&] { return i ? make(9 * channels * channels) : nullptr; };
    units.push_back({weights(), make(channels, 1, 0.1f), make(channels, 8), make(channels),
                     make(channels, 2), make(size), (length - i) % 2 ? make(size) : nullptr,
                     make(4 * channels)});
    gradients.push_back({weights(), make(channels), make(channels)});
  }
  const float *shortcut = length % 2 ? nullptr : make(size), *gradient = make(size);
  float *outer = make(size), *inner = make(size);
  const auto loss = [&] {
    chain_forward(convolver, units, shortcut, {true, 0.1, 1e-5});
    return dot(units.back().kept, gradient, size);
  };
  const double before = loss();
  chain_backward(convolver, units, gradients, gradient, outer, inner);
  const float* slope = shortcut ? inner : outer;
  const double square = dot(slope, slope, size), step = 0.05 / std::sqrt(square);
  for (int64_t i = 0; i < size; ++i) units[0].maps[i] += step * slope[i];
  return std::fabs((loss() - before) / (step * square) - 1) < 0.05;
}

}  // namespace

int main(int, char** arguments) {
  const MapShape shapes[] = {
      {1, 1, 1, 16}, {9, 13, 10, 16}, {3, 5, 9, 32}, {2, 8, 8, 64}, {1, 3, 7, 128}};
  const ConvolutionKernels& kernels = convolution_kernels(arguments[1]);
  for (const MapShape& shape : shapes) {
    std::vector<char> workspace(Convolver::workspace_bytes(kernels, shape.channels, kThreads));
    const Convolver convolver(kernels, shape, kThreads, workspace.data());
    if (!convolves(convolver)) return 1;
    if (shape.count > 1 && !(chains(convolver, 3) && chains(convolver, 4))) return 2;
  }
  std::puts("the convolution is clean");
}
