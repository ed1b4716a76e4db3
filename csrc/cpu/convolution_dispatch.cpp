// Chooses an instruction set's convolution and spreads it over threads. Built for the baseline.
#include <algorithm>

#include "cpu/convolution.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"

namespace tdmer::cpu {
namespace {

// A thread's workspace holds its moments, its share of the weights' gradient and its scratch.
int64_t moment_bytes(int64_t channels) { return 2 * channels * sizeof(double); }
int64_t weight_count(int64_t channels) { return 9 * channels * channels; }

}  // namespace

const ConvolutionKernels& convolution_kernels(const std::string& level) {
  kernels(level);  // checks the CPU
#if defined(TDMER_X86_LEVELS)
  if (level == "avx2") return avx2::kConvolutionKernels;
  if (level == "avx512") return avx512::kConvolutionKernels;
#endif
  return baseline::kConvolutionKernels;
}

int64_t Convolver::workspace_bytes(const ConvolutionKernels& kernels, int64_t channels,
                                   int threads) {
  const int64_t floats = weight_count(channels) + kernels.scratch_floats(channels);
  return threads * (moment_bytes(channels) + floats * sizeof(float));
}

Convolver::Convolver(const ConvolutionKernels& kernels, const MapShape& shape, int threads,
                     void* workspace)
    : kernels_(kernels),
      shape_(shape),
      threads_(int(std::clamp<int64_t>(shape.count, 1, threads))),
      workspace_(static_cast<char*>(workspace)) {}

template <class Work>
const double* Convolver::run(float* weight_gradient, Work work) const {
  const int64_t channels = shape_.channels;
  const auto part_of = [&](int64_t index) {
    char* const start = workspace_ + workspace_bytes(kernels_, channels, int(index));
    float* const own_gradient = reinterpret_cast<float*>(start + moment_bytes(channels));
    return Part{shape_.count * index / threads_, shape_.count * (index + 1) / threads_,
                own_gradient + weight_count(channels), reinterpret_cast<double*>(start),
                index ? own_gradient : weight_gradient};
  };
  parallel_for(threads_, threads_, [&](int64_t index, int) {
    const Part part = part_of(index);
    std::fill_n(part.moments, 2 * channels, 0.0);
    work(part);
  });
  double* const moments = part_of(0).moments;
  for (int index = 1; index < threads_; ++index) {
    const Part part = part_of(index);
    for (int64_t i = 0; i < 2 * channels; ++i) moments[i] += part.moments[i];
    for (int64_t i = 0; weight_gradient && i < weight_count(channels); ++i) {
      weight_gradient[i] += part.weight_gradient[i];
    }
  }
  return moments;
}

const double* Convolver::forward(const ForwardParams& params, bool with_moments) const {
  return run(nullptr, [&](Part part) {
    if (!with_moments) part.moments = nullptr;
    kernels_.forward(params, part);
  });
}

const double* Convolver::backward(const BackwardParams& params, float* weight_gradient) const {
  return run(weight_gradient, [&](const Part& part) { kernels_.backward(params, part); });
}

const double* Convolver::measure(const float* maps) const {
  return run(nullptr, [&](const Part& part) { kernels_.measure(shape_, maps, part); });
}

void Convolver::correlate(const float* maps, const float* gradient, float* weight_gradient) const {
  run(weight_gradient, [&](const Part& part) { kernels_.correlate(shape_, maps, gradient, part); });
}

void Convolver::combine(const float* gradient, const float* maps, const float* coefficients,
                        float* out) const {
  run(nullptr,
      [&](const Part& part) { kernels_.combine(shape_, gradient, maps, coefficients, out, part); });
}

}  // namespace tdmer::cpu
