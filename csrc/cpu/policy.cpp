// One image of the policy op: its transforms pass it between two canvases, and it is normalised.
#include "cpu/interleave.h"
#include "cpu/kernels.h"
#include "cpu/policy_colours.h"
#include "cpu/policy_geometry.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

Canvas take_canvas(const Shape& shape, Scratch& scratch) {
  Canvas canvas{nullptr, static_cast<int>(shape.height), static_cast<int>(shape.width)};
  scratch.take<uint8_t>(canvas.margin());
  canvas.data = scratch.take<uint8_t>(canvas.values() + canvas.margin());
  return canvas;
}

void read_image(const Images& images, int64_t image, const Canvas& to) {
  const uint8_t* const from = images.data + image * images.image_stride;
  const Strides strides{images.channel_stride, images.row_stride, images.column_stride};
  if (strides.channel == 1 && strides.column == kPolicyChannels && strides.row == to.row_values()) {
    memcpy(to.data, from, to.values());
  } else {
    interleave<kPolicyChannels>(from, strides, to.height, to.width, false, to.data,
                                to.row_values());
  }
}

// Returns whether the result is in `to`. Otherwise it is still in `from`.
bool apply(const Transform& transform, const Canvas& from, const Canvas& to) {
  const auto [kind, a, b, c] = transform;
  switch (kind) {
    case TransformKind::kNone:
      return false;
    case TransformKind::kCutout:
      cut_out(from, a, b, c);
      return false;
    case TransformKind::kShear:
    case TransformKind::kRotate:
      resample(from, to, affine_of(transform, from.height, from.width));
      break;
    case TransformKind::kTranslate:
      translate(from, to, a, b);
      break;
    case TransformKind::kBrightness:
      blend_with_level(from, to, a, 0);
      break;
    case TransformKind::kColor:
      blend_with_grey(from, to, a);
      break;
    case TransformKind::kContrast:
      blend_with_level(from, to, a, mean_grey_of(from));
      break;
    case TransformKind::kSharpness:
      blend_with_smoothed(from, to, a);
      break;
    case TransformKind::kPosterize:
      posterize(from, to, a);
      break;
    case TransformKind::kSolarize:
      solarize(from, to, a);
      break;
    case TransformKind::kAutoContrast:
      autocontrast(from, to);
      break;
    case TransformKind::kEqualize:
      equalize(from, to);
      break;
  }
  return true;
}

void normalise(const PolicyParams& params, const Canvas from, float* out) {
  constexpr int kPeriod = kPolicyChannels * kLanes;
  Floats scales[kPolicyChannels], biases[kPolicyChannels];
  for (int i = 0; i < kPeriod; ++i) {
    scales[i / kLanes][i % kLanes] = params.scale[i % kPolicyChannels];
    biases[i / kLanes][i % kLanes] = params.bias[i % kPolicyChannels];
  }
  const auto finish = [&](int64_t place, int v) __attribute__((always_inline)) {
    return to_floats(widen(load<Bytes>(from.data + place))) * scales[v] + biases[v];
  };
  const int64_t values = from.values();
  int64_t i = 0;
  for (; i + kPeriod <= values; i += kPeriod) {
    TDMER_UNROLL
    for (int v = 0; v < kPolicyChannels; ++v)
      store(out + i + v * kLanes, finish(i + v * kLanes, v));
  }
  for (int v = 0; i < values; ++v, i += kLanes) store_some(out + i, finish(i, v), values - i);
}

}  // namespace

int64_t policy_scratch_bytes(const Shape& shape) {
  Scratch scratch;
  take_canvas(shape, scratch);
  return 2 * scratch.used();
}

void policy(const PolicyParams& params, int64_t image, void* memory) {
  Scratch scratch(memory);
  const Canvas canvases[] = {take_canvas(params.shape, scratch),
                             take_canvas(params.shape, scratch)};
  int current = 0;
  read_image(params.images, image, canvases[current]);
  for (int64_t i = 0; i < params.depth; ++i) {
    const Transform transform = checked(params.transforms[image * params.depth + i]);
    current ^= apply(transform, canvases[current], canvases[!current]);
  }
  normalise(params, canvases[current], params.out + image * image_bytes(params.shape));
}

}  // namespace tdmer::cpu::TDMER_ISA
