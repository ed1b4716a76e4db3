// The trainer's 3×3 convolution of stride 1 and padding 1, in Winograd's form F(4×4, 3×3), which
// needs a quarter of the multiplications. BatchNorm, the shortcut and ReLU can happen on the way in
// and out, so that they make no passes of their own over the maps. A GPU has cuDNN.
//
// Maps are [count][height][width][channels], and weights [outputs][3][3][inputs].
#pragma once

#include <cstdint>
#include <string>

namespace tdmer::cpu {

struct MapShape {
  int64_t count, height, width;
  int64_t channels;  // 16, 32, 64 or 128, as many out as in
};

// ReLU(scale · maps + shift + shortcut). Without coefficients, it is the maps as they are.
struct Activation {
  const float* maps;
  const float* coefficients;  // [2][channels]: scale and shift
  const float* shortcut;      // or null
  float* kept;                // or null; the forward pass writes it, and the backward pass reads it
};

// out = the convolution of the activation, plus the bias. Without weights, it only fills `kept`.
struct ForwardParams {
  MapShape shape;
  Activation in;
  const float* weights;
  const float* bias;  // [channels], or null; only for an activation without coefficients
  float* out;
};

// The gradient of ForwardParams::out is α · gradient + β · out + γ, as BatchNorm has it. Without
// weights, `gradient` is already that of the activation.
struct BackwardParams {
  MapShape shape;
  Activation in;
  const float *weights, *out, *gradient;
  const float* coefficients;       // [3][channels]: α, β and γ
  const float* shortcut_gradient;  // what else reaches a kept activation; or null
  float* in_gradient;              // before the ReLU; it may be `shortcut_gradient`
};

// One thread's images, and where it leaves its share of the sums over images.
struct Part {
  int64_t first, last;
  float* scratch;
  double* moments;         // [2][channels], added to; or null
  float* weight_gradient;  // overwritten
};

struct ConvolutionKernels {
  int64_t (*scratch_floats)(int64_t channels);  // for each thread, a multiple of 16
  // Moments: Σ out and Σ out².
  void (*forward)(const ForwardParams&, const Part&);
  // Moments: Σ in_gradient and Σ in_gradient · in.maps.
  void (*backward)(const BackwardParams&, const Part&);
  // The weights' gradient alone, from the plain maps and the gradient of their convolution.
  void (*correlate)(const MapShape&, const float* maps, const float* gradient, const Part&);
  // Moments: Σ maps and Σ maps².
  void (*measure)(const MapShape&, const float* maps, const Part&);
  // out = α · gradient + β · maps + γ. It may be `gradient`.
  void (*combine)(const MapShape&, const float* gradient, const float* maps,
                  const float* coefficients, float* out, const Part&);
};

// Throws std::runtime_error if this CPU cannot run that level.
const ConvolutionKernels& convolution_kernels(const std::string& level);

// Spreads the kernels over threads, and adds up their parts in a fixed order.
class Convolver {
 public:
  static int64_t workspace_bytes(const ConvolutionKernels&, int64_t channels, int threads);

  // The workspace must be aligned for doubles, and is fastest when aligned to 64 bytes.
  Convolver(const ConvolutionKernels&, const MapShape&, int threads, void* workspace);

  const MapShape& shape() const { return shape_; }

  // These return the moments, which last until the next call.
  const double* forward(const ForwardParams&, bool with_moments) const;
  const double* backward(const BackwardParams&, float* weight_gradient) const;
  const double* measure(const float* maps) const;

  void correlate(const float* maps, const float* gradient, float* weight_gradient) const;
  void combine(const float* gradient, const float* maps, const float* coefficients,
               float* out) const;

 private:
  template <class Work>
  const double* run(float* weight_gradient, Work) const;

  const ConvolutionKernels& kernels_;
  MapShape shape_;
  int threads_;
  char* workspace_;
};

namespace baseline {
extern const ConvolutionKernels kConvolutionKernels;
}
namespace avx2 {
extern const ConvolutionKernels kConvolutionKernels;
}
namespace avx512 {
extern const ConvolutionKernels kConvolutionKernels;
}

}  // namespace tdmer::cpu
