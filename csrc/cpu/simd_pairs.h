// 16-bit integer arithmetic, which does twice the multiplications of float32 in an instruction.
// Each 32-bit lane holds a pair of int16. All instruction sets give the same results.
#pragma once

#include "cpu/simd.h"

namespace tdmer::cpu::TDMER_ISA {

TDMER_INLINE Ints make_pairs(Ints low, Ints high) {
  return (Ints)(((Words)low & 0xffff) | ((Words)high << 16));
}
TDMER_INLINE Ints low_halves(Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; }
TDMER_INLINE Ints high_halves(Ints pairs) { return pairs >> 16; }

// a.low * b.low + a.high * b.high
TDMER_INLINE Ints dot_pairs(Ints a, Ints b) {
#if defined(TDMER_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(TDMER_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(TDMER_SSE2)
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return low_halves(a) * low_halves(b) + high_halves(a) * high_halves(b);
#endif
}

// a * b / 2^15 for each int16, rounded.
TDMER_INLINE Ints scale_pairs(Ints a, Ints b) {
#if defined(TDMER_AVX512)
  return (Ints)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
#elif defined(TDMER_AVX2)
  return (Ints)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#else
  const Ints low = dot_pairs(a, b & 0xffff), high = dot_pairs(a, b & ~0xffff);
  return make_pairs((low + (1 << 14)) >> 15, (high + (1 << 14)) >> 15);
#endif
}

constexpr int kRunVectors = kLanes == 16 ? 2 : 4;
constexpr int kRunPixels = kRunVectors * kLanes;

// Clips to 0..255 and writes kRunPixels bytes.
TDMER_INLINE void store_run(uint8_t* to, const Ints (&run)[kRunVectors]) {
#if defined(TDMER_AVX2)
  // The packs work within 128-bit halves, so groups of four pixels come out interleaved.
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)run[0], (__m256i)run[1]),
                                            _mm256_packs_epi32((__m256i)run[2], (__m256i)run[3]));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#elif defined(TDMER_SSE2)
  store(to, _mm_packus_epi16(_mm_packs_epi32((__m128i)run[0], (__m128i)run[1]),
                             _mm_packs_epi32((__m128i)run[2], (__m128i)run[3])));
#else
  TDMER_UNROLL
  for (int v = 0; v < kRunVectors; ++v) {
    store(to + v * kLanes, narrow(clamp(run[v], Ints{}, Ints{} + 255)));
  }
#endif
}

}  // namespace tdmer::cpu::TDMER_ISA
