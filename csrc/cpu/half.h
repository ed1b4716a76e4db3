// The two 16-bit float formats, without relying on conversion instructions.
#pragma once

#include "cpu/simd.h"

namespace tdmer::cpu::TDMER_ISA {

TDMER_INLINE float from_half(uint16_t half) {
  const uint32_t unsigned_bits = half & 0x7fff, exponent = unsigned_bits >> 10;
  const uint32_t bits = (unsigned_bits << 13) + ((exponent == 31 ? 255 - 31 : 127 - 15) << 23);
  const float value = exponent == 0 ? unsigned_bits * 0x1p-24f : load<float>(&bits);
  return half & 0x8000 ? -value : value;
}

// Of halves that have been widened.
TDMER_INLINE Floats from_halves(Words halves) {
  const Ints size = (Ints)halves & 0x7fff;
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints bits = size < 0x400 ? (Ints)(to_floats(size) * 0x1p-24f) : normal;
  return (Floats)((Words)(bits | ((size > 0x7bff) & 0x7f800000)) | (halves & 0x8000) << 16);
}

// Drops the low bits, to nearest with ties to even.
template <int kDropped>
TDMER_INLINE Words round_bits(Words bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1)) >> kDropped;
}

TDMER_INLINE Shorts to_bfloat16(Floats value) {
  return narrow_to_shorts(round_bits<16>((Words)value));
}

// What is too large becomes infinite.
TDMER_INLINE Shorts to_half(Floats value) {
  const Floats size = lesser(magnitude(value), splat(0x1p16f));
  const Words normal = round_bits<13>((Words)size - ((127u - 15) << 23));
  const Words subnormal = (Words)round_to_ints(size * 0x1p24f);
  const Words sign = ((Words)value >> 16) & 0x8000;
  return narrow_to_shorts((size < 0x1p-14f ? subnormal : normal) | sign);
}

}  // namespace tdmer::cpu::TDMER_ISA
