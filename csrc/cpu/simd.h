// Vectors at the instruction set's own width. Every file that includes this is built once per
// instruction set, in the namespace TDMER_ISA, and uses no standard templates: the linker would
// merge their copies, and might keep one that this CPU cannot run.
#pragma once

#include <cstdint>
#include <cstring>

// TDMER_PORTABLE_LANES builds any width without intrinsics, so that tests reach every tile shape.
#if defined(TDMER_PORTABLE_LANES)
#define TDMER_LANES TDMER_PORTABLE_LANES
#elif defined(__AVX512BW__)
#define TDMER_LANES 16
#define TDMER_AVX512
#elif defined(__AVX2__)
#define TDMER_LANES 8
#define TDMER_AVX2
#elif defined(__SSE2__)
#define TDMER_LANES 4
#define TDMER_SSE2
#else
#define TDMER_LANES 4
#endif

#if defined(TDMER_AVX512) || defined(TDMER_AVX2) || defined(TDMER_SSE2)
#include <immintrin.h>
#endif

// TDMER_COMPACT is for sanitizers, which take minutes to compile the unrolled code.
#if defined(TDMER_COMPACT)
#define TDMER_INLINE inline
#define TDMER_UNROLL
#else
#define TDMER_INLINE inline __attribute__((always_inline))
#define TDMER_UNROLL _Pragma("GCC unroll 16")
#endif

namespace tdmer::cpu::TDMER_ISA {

constexpr int kLanes = TDMER_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef float Quad __attribute__((vector_size(16)));

template <class T>
TDMER_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

// Gives b where a is NaN.
template <class T>
TDMER_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
TDMER_INLINE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

constexpr int round_up(int value, int step) { return (value + step - 1) / step * step; }

template <class V>
TDMER_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
TDMER_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// Touches at most `count` elements; the other lanes are zero.
template <class V, class T>
TDMER_INLINE V load_some(const T* from, int count) {
  if (count * sizeof(T) >= sizeof(V)) return load<V>(from);
  V value{};
  memcpy(&value, from, count * sizeof(T));
  return value;
}

template <class V, class T>
TDMER_INLINE void store_some(T* to, V value, int count) {
  if (count * sizeof(T) >= sizeof(V)) return store(to, value);
  memcpy(to, &value, count * sizeof(T));
}

// Picks from the lanes of `a` followed by those of `b`.
template <int... kPicks, class V>
TDMER_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kPicks...});
#endif
}

TDMER_INLINE Floats splat(float value) { return value - Floats{}; }
TDMER_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
TDMER_INLINE Floats magnitude(Floats value) { return (Floats)((Ints)value & 0x7fffffff); }

// To nearest, ties to even, for magnitudes under 2^22: the sum has no bits left for a fraction.
TDMER_INLINE Ints round_to_ints(Floats value) {
  const Floats shift = splat(0x1.8p23f);
  return (Ints)((Words)(value + shift) - (Words)shift);
}

// The same in one instruction, where the sum above would take two.
TDMER_INLINE Ints nearest_ints(Floats value) {
#if defined(TDMER_AVX512)
  return (Ints)_mm512_cvtps_epi32((__m512)value);
#elif defined(TDMER_AVX2)
  return (Ints)_mm256_cvtps_epi32((__m256)value);
#elif defined(TDMER_SSE2)
  return (Ints)_mm_cvtps_epi32((__m128)value);
#else
  return round_to_ints(value);
#endif
}

TDMER_INLINE Ints widen(Bytes bytes) {
#if defined(TDMER_AVX512)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(TDMER_AVX2)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(&bytes)));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

TDMER_INLINE Words widen(Shorts shorts) {
#if defined(TDMER_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

// Each value must fit. GCC's own conversions for AVX2 are much longer.
TDMER_INLINE Shorts narrow_to_shorts(Words values) {
#if defined(TDMER_AVX2)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                  _mm256_extracti128_si256((__m256i)values, 1));
#else
  return __builtin_convertvector(values, Shorts);
#endif
}

TDMER_INLINE Bytes narrow(Ints values) {
#if defined(TDMER_AVX2)
  const __m128i shorts = (__m128i)narrow_to_shorts((Words)values);
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
#else
  return __builtin_convertvector(values, Bytes);
#endif
}

// `min`, which GCC turns into a comparison and a blend when one side is a constant.
TDMER_INLINE Floats lesser(Floats a, Floats b) {
#if defined(TDMER_AVX512)
  return (Floats)_mm512_min_ps((__m512)a, (__m512)b);
#elif defined(TDMER_AVX2)
  return (Floats)_mm256_min_ps((__m256)a, (__m256)b);
#elif defined(TDMER_SSE2)
  return (Floats)_mm_min_ps((__m128)a, (__m128)b);
#else
  return min(a, b);
#endif
}

// Keeps GCC from loading a vector anew for each multiplication that uses it.
TDMER_INLINE Floats in_register(Floats value) {
#if defined(TDMER_AVX2)
  asm("" : "+x"(value));
#endif
  return value;
}

TDMER_INLINE Floats clamp_pixels(Floats value) { return clamp(value, Floats{}, splat(255)); }

TDMER_INLINE Quad fold(Floats value) {
  Quad parts[kLanes / 4];
  store(parts, value);
  TDMER_UNROLL
  for (int half = kLanes / 8; half > 0; half /= 2) {
    TDMER_UNROLL
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return parts[0];
}

TDMER_INLINE float sum_lanes(Floats value) {
  const Quad quad = fold(value);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// Each vector's sum.
TDMER_INLINE Quad sum_lanes(const Floats (&values)[4]) {
  const Quad a = fold(values[0]), b = fold(values[1]), c = fold(values[2]), d = fold(values[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

TDMER_INLINE float max_lane(Floats value) {
  float largest = value[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = max(value[lane], largest);
  return largest;
}

}  // namespace tdmer::cpu::TDMER_ISA
