// Float factors to 8 bits an entry.
#include "cpu/half.h"
#include "cpu/kernels.h"

namespace tdmer::cpu::TDMER_ISA {
namespace {

float levels_per_unit(float peak) { return peak > kNegligible * kNegligible ? kLevels / peak : 0; }

TDMER_INLINE Ints levels_of(Floats values, float per_unit) {
  return round_to_ints(clamp(values * per_unit, splat(-kLevels), splat(kLevels)));
}

}  // namespace

float peak_of(const float* column, int count) {
  Floats peak{};
  for (int i = 0; i < count; i += kLanes) {
    peak = max(magnitude(load_some<Floats>(column + i, count - i)), peak);
  }
  return max_lane(peak);
}

// Returns the column's largest magnitude.
float pack_column(const float* column, int count, uint8_t* bytes) {
  const float peak = peak_of(column, count), per_unit = levels_per_unit(peak);
  for (int i = 0; i < count; i += kLanes) {
    const Ints levels = levels_of(load_some<Floats>(column + i, count - i), per_unit);
    store_some(bytes + i, narrow(levels + kZeroPoint), count - i);
  }
  return peak;
}

// Packs the column as if `peak` were its largest magnitude, and leaves it with the packed values.
void round_column(float* column, int count, float peak, uint8_t* bytes) {
  const float per_unit = levels_per_unit(peak);
  for (int i = 0; i < count; i += kLanes) {
    const Ints levels = levels_of(load_some<Floats>(column + i, count - i), per_unit);
    store_some(bytes + i, narrow(levels + kZeroPoint), count - i);
    store_some(column + i, to_floats(levels) * (peak / kLevels), count - i);
  }
}

// Moves each entry to the value that it will have once packed.
void snap_column(float* column, int count) {
  const float peak = peak_of(column, count), per_unit = levels_per_unit(peak);
  for (int i = 0; i < count; i += kLanes) {
    const Ints levels = levels_of(load_some<Floats>(column + i, count - i), per_unit);
    store_some(column + i, to_floats(levels) * (peak / kLevels), count - i);
  }
}

void pack_component(const Shape& shape, const float* a, const float* b, const float* c,
                    uint8_t* component) {
  uint8_t* const columns = component + kWeightBytes;
  const float weight = pack_column(a, shape.channels, columns) *
                       pack_column(b, shape.height, columns + shape.channels) *
                       pack_column(c, shape.width, columns + shape.channels + shape.height);
  const uint16_t half = to_half(splat(clamp(weight, 0.0f, kMaxWeight)))[0];
  component[0] = half & 0xff;
  component[1] = half >> 8;
}

void quantize(const QuantizeParams& params, int64_t image, void*) {
  const Shape& shape = params.shape;
  for (int64_t row = image * shape.rank; row < (image + 1) * shape.rank; ++row) {
    const float* const a = params.factors + row * column_values(shape);
    pack_component(shape, a, a + shape.channels, a + shape.channels + shape.height,
                   params.codes + row * component_bytes(shape));
  }
}

}  // namespace tdmer::cpu::TDMER_ISA
