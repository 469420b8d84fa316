// Vectors of the CPU's own width, and the few operations that the compiler's vector types lack.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 64")

namespace sublet::SUBLET_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr float kInfinity = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
INLINE Floats splat(float value) { return value - Floats{}; }

template <class T = Floats> INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T> INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

// For the end of an array: `count` may be less than a vector, or more.
INLINE Floats load_some(const float* from, Size count, float filler = 0) {
  if (count >= kLanes) return load(from);
  Floats value = splat(filler);
  for (Size lane = 0; lane < count; lane++) value[lane] = from[lane];
  return value;
}

INLINE void store_some(float* to, Size count, Floats value) {
  if (count >= kLanes) return store(to, value);
  for (Size lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE Floats widen(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Words bits = __builtin_convertvector(halves, Words);
  return (Floats)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
#endif
}

// Rounds to the nearest float16, and saturates where that would overflow.
INLINE Halves narrow(Floats values) {
  values = most(splat(-65504), least(splat(65504), values));
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words bits = (Words)(values * 0x1p-112f), size = bits & 0x7fffffff;
  return __builtin_convertvector((size + 0xfff + (size >> 13 & 1)) >> 13 | (bits >> 16 & 0x8000), Halves);
#endif
}

// Each lane beside the one that is `Distance` away.
template <int Distance, class Vector> INLINE Vector partners(Vector values) {
  Vector others;
  UNROLL for (int lane = 0; lane < kLanes; lane++) others[lane] = values[lane ^ Distance];
  return others;
}

template <int Half = kLanes / 2, class Vector, class Combine> INLINE auto reduce(Vector values, Combine combine) {
  if constexpr (Half == 0) return +values[0];
  else return reduce<Half / 2>(combine(values, partners<Half>(values)), combine);
}

template <class Vector> INLINE auto total(Vector values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

INLINE float largest(Floats values) { return reduce(values, most<Floats>); }

// To the nearest integer, for magnitudes under 2^22.
INLINE Floats rounded(Floats values) { return values + 0x1.8p23f - 0x1.8p23f; }

// Results under e^-60 are zero, which keeps slow subnormal numbers out of what follows.
INLINE Floats exp(Floats x) {
  const Floats bounded = least(splat(80), most(splat(-61), x));
  const Floats twos = rounded(bounded * 1.44269504f);
  const Floats rest = fma(twos, splat(-1.42860677e-6f), fma(twos, splat(-0.693145752f), bounded));
  constexpr float kTaylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f};
  Floats series = splat(1 / 720.f);
  UNROLL for (int term = 0; term < 6; term++) series = fma(series, rest, splat(kTaylor[term]));
  const Floats power = (Floats)((__builtin_convertvector(twos, Ints) + 127) << 23);
  return x < -60 ? Floats{} : series * power;
}

// In place and in order. Given the intrinsic, GCC gathers the additions to each sum, runs out of
// registers for their inputs, and spills them in the innermost loop.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  Floats value = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  sum = value;
#else
  sum = fma(a, b, sum);
#endif
}

struct Column {
  const float* x;
  Size stride;
  INLINE float operator[](int row) const { return x[row * stride]; }
};

// Sums held in registers. Each is added to in the order of the calls, whatever the tile's shape:
// that is why a row's result does not depend on its batch.
template <int Rows, int Vectors> struct Tile {
  Floats sums[Rows][Vectors];

  INLINE Tile() {
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = Floats{};
  }

  // `column[r]` is the input of row r.
  template <class Inputs> INLINE void add(const Inputs& column, const Floats (&weights)[Vectors]) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const Floats input = splat(column[r]);
      UNROLL for (int v = 0; v < Vectors; v++) add_product(sums[r][v], input, weights[v]);
    }
  }
};

// Calls `body.operator()<count>()`, for a count from 1 to Most that is only known at run time.
template <int Most, class Body> INLINE void with_count(Size count, Body body) {
  if (count == Most) return body.template operator()<Most>();
  if constexpr (Most > 1) with_count<Most - 1>(count, body);
}

}  // namespace sublet::SUBLET_ISA
