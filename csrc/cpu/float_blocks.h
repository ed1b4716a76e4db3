// Reading blocks of float32, bfloat16 or float16 values, at any strides and alignment.
#pragma once

#include "cpu/half.h"
#include "cpu/kernels.h"

namespace tdmer::cpu::TDMER_ISA {

template <OutputType kFloatType>
struct FloatType {
  static constexpr OutputType kType = kFloatType;
  static constexpr int kBytes = kType == OutputType::kFloat32 ? 4 : 2;

  // Touches at most `count` values; the other lanes are zero.
  static TDMER_INLINE Floats read(const uint8_t* from, int count = kLanes) {
    if (kType == OutputType::kFloat32) return load_some<Floats>(from, count * kBytes);
    const Words bits = widen(load_some<Shorts>(from, count * kBytes));
    return kType == OutputType::kBFloat16 ? (Floats)(bits << 16) : from_halves(bits);
  }

  static TDMER_INLINE float read_one(const uint8_t* from) {
    if (kType == OutputType::kFloat32) return load<float>(from);
    const uint32_t bits = load<uint16_t>(from), widened = bits << 16;
    return kType == OutputType::kBFloat16 ? load<float>(&widened) : from_half(bits);
  }
};

template <class Visit>
TDMER_INLINE void with_float_type(OutputType type, Visit visit) {
  if (type == OutputType::kFloat32) return visit(FloatType<OutputType::kFloat32>{});
  if (type == OutputType::kBFloat16) return visit(FloatType<OutputType::kBFloat16>{});
  visit(FloatType<OutputType::kFloat16>{});
}

inline int value_bytes(OutputType type) { return type == OutputType::kFloat32 ? 4 : 2; }

struct Axis {
  int64_t size, stride;  // in values
};

// Whether walking `outer` and then `inner` is walking one longer axis, which `inner` then becomes.
inline bool merge(Axis& outer, Axis& inner) {
  if (inner.size == 1) inner.stride = outer.stride;
  if (outer.size > 1 && outer.stride != inner.size * inner.stride) return false;
  inner.size *= outer.size;
  outer = {1, 0};
  return true;
}

// Writes each row's columns side by side, as float32, and nothing beyond them.
void read_block(const uint8_t* from, OutputType type, Axis rows, Axis columns, float* to,
                int64_t to_stride);

}  // namespace tdmer::cpu::TDMER_ISA
