// The integer arithmetic of the policy op's transforms, for the CPU and CUDA kernels alike.
// tdmer/ops/_twin_batch.py defines it. The functions are static, because the linker would
// otherwise merge the copies that were built for different instruction sets.
#pragma once

#include "params.h"

#if defined(__CUDACC__)
#define TDMER_POLICY_MATH static __device__ __forceinline__
#else
#define TDMER_POLICY_MATH static inline
#endif

namespace tdmer::policy_math {

constexpr int kLevelCount = 256;
constexpr int kFill = 128;         // of what a shear, a rotation or a translation uncovers
constexpr int kPositionBits = 17;  // a source position counts halves of 1 / kTransformUnit
constexpr int kShareBits = 7, kWholeShare = 1 << kShareBits;  // of a bilinear tap
constexpr int kFactorBits = 12, kMaxFactor = (1 << 15) - 1;
constexpr int kRedShare = 77, kGreenShare = 150, kBlueShare = 29;  // of grey, in 256ths

TDMER_POLICY_MATH int within(int value, int low, int high) {
  return value < low ? low : value > high ? high : value;
}

// With every field in its range.
TDMER_POLICY_MATH Transform checked(const Transform& given) {
  const bool known = given.kind > TransformKind::kNone && given.kind <= TransformKind::kCutout;
  const bool blends =
      given.kind >= TransformKind::kBrightness && given.kind <= TransformKind::kSharpness;
  return {
      known ? given.kind : TransformKind::kNone,
      blends ? within(given.a, 0, kMaxFactor) : within(given.a, -kTransformUnit, kTransformUnit),
      within(given.b, -kTransformUnit, kTransformUnit),
      within(given.c, -kTransformUnit, kTransformUnit)};
}

// Where the centre of an output pixel lies along one axis of the source.
struct SourceAxis {
  int per_column, per_row, start;
};

struct Affine {
  SourceAxis x, y;
};

// The axis on which the point (pivot_x, pivot_y), in half pixels, lands at `pivot`.
TDMER_POLICY_MATH SourceAxis source_axis(int by_x, int by_y, int pivot_x, int pivot_y, int pivot) {
  return {2 * by_x, 2 * by_y, by_x * (1 - pivot_x) + by_y * (1 - pivot_y) + pivot * kTransformUnit};
}

// A shear keeps the top left corner in place, and a rotation the centre.
TDMER_POLICY_MATH Affine affine_of(const Transform& transform, int height, int width) {
  const int a = transform.a, b = transform.b;
  if (transform.kind == TransformKind::kShear) {
    return {source_axis(kTransformUnit, a, 0, 0, 0), source_axis(b, kTransformUnit, 0, 0, 0)};
  }
  return {source_axis(a, -b, width, height, width), source_axis(b, a, width, height, height)};
}

TDMER_POLICY_MATH int position_of(const SourceAxis& axis, int x, int y) {
  return axis.start + axis.per_column * x + axis.per_row * y;
}

TDMER_POLICY_MATH bool is_inside(int position, int side) {
  return position >= 0 && position < side << kPositionBits;
}

// From a position to its distance from the first pixel's centre, rounded to whole shares.
constexpr int kTapShift = kPositionBits - kShareBits;
constexpr int kTapOffset = (1 << (kTapShift - 1)) - (1 << (kPositionBits - 1));

// The first tap's place, and below it the second tap's share.
TDMER_POLICY_MATH int taps_of(int position, int side) {
  return within((position + kTapOffset) >> kTapShift, 0, (side - 1) << kShareBits);
}

TDMER_POLICY_MATH int mix(int first, int second, int taps) {
  return first * kWholeShare + (second - first) * (taps & (kWholeShare - 1));
}

// Of a value that has been mixed along both axes.
TDMER_POLICY_MATH int round_mixed(int value) {
  return (value + (1 << (2 * kShareBits - 1))) >> 2 * kShareBits;
}

// The grey level of the whole image, from the sums of its channels.
TDMER_POLICY_MATH int mean_grey(int64_t red, int64_t green, int64_t blue, int64_t pixels) {
  const int64_t sum = kRedShare * red + kGreenShare * green + kBlueShare * blue;
  return static_cast<int>((sum + 128 * pixels) / (256 * pixels));
}

// AutoContrast gives (value - low) * gain >> 8. The product fits in 16 bits.
struct Stretch {
  int low, gain;
};

TDMER_POLICY_MATH Stretch stretch_of(int low, int high) {
  if (high <= low) return {0, 256};
  return {low, (255 * 256 + high - low - 1) / (high - low)};
}

// Equalize gives (count of darker values + step / 2) / step, or changes nothing if the step is 0.
TDMER_POLICY_MATH int equalize_step(int pixels, int brightest_count) {
  return (pixels - brightest_count) / 255;
}

}  // namespace tdmer::policy_math
