// A reader for each format of loader/matrix.py. Given the start of a step, `get` gives vector
// `vector` of the step's column `column`.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

INLINE Words line(const uint8_t* step, int index, int vector) {
  return load<Words>(step + index * kLineBytes + vector * sizeof(Words));
}

struct F32 {
  static constexpr int kColumns = 1, kLines = 1;
  INLINE Floats get(const uint8_t* step, int, int vector) const { return (Floats)line(step, 0, vector); }
};

struct Bf16 {
  static constexpr int kColumns = 2, kLines = 1;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const Words pair = line(step, 0, vector);
    return (Floats)(column == 0 ? pair << 16 : pair & 0xffff0000);
  }
};

struct F16 {
  static constexpr int kColumns = 2, kLines = 1;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    return widen(load<Halves>(step + (column * kPanelVectors + vector) * sizeof(Halves)));
  }
};

struct Grouped {
  static constexpr bool kIsGroup = true;
};

struct Int8 : Grouped {
  static constexpr int kColumns = kGroupColumns, kLines = 1 + kGroupColumns / 4;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const Ints code = (Ints)(line(step, 1 + column / 4, vector) >> column % 4 * 8 & 0xff) - 128;
    return __builtin_convertvector(code, Floats) * (Floats)line(step, 0, vector);
  }
};

// E4M3's bits go to their places in a float32. Below 2^-6 that gives 2^-7 more than half the value.
struct Fp8 : Grouped {
  static constexpr int kColumns = 64, kLines = 1 + kColumns / 4;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const Words code = line(step, 1 + column / 4, vector) << (24 - column % 4 * 8);
    const Floats size = (Floats)((code >> 4 & 0x07f00000) + (120 << 23));
    const Floats scale = (Floats)(line(step, 0, vector) ^ (code & 0x80000000));
    return least(size, fma(size, splat(2), splat(-0x1p-6f))) * scale;
  }
};

template <int Columns> struct Int4 : Grouped {
  static constexpr int kColumns = Columns, kLines = 1 + Columns / 8;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const Words heads = line(step, 0, vector), code = line(step, 1 + column / 8, vector) >> column % 8 * 4 & 15;
    return __builtin_convertvector((Ints)(code - (heads & 0xff)), Floats) * (Floats)(heads & 0xffffff00);
  }
};

// As with E4M3, for values below 1.
struct Fp4 : Grouped {
  static constexpr int kColumns = 32, kLines = 1 + kColumns / 8;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const Words code = line(step, 1 + column / 8, vector) << (28 - column % 8 * 4);
    const Floats size = (Floats)((code >> 6 & 0x01c00000) + (126 << 23));
    const Floats scale = (Floats)(line(step, 0, vector) ^ (code & 0x80000000));
    return least(size, fma(size, splat(2), splat(-1))) * scale;
  }
};

// A delta's codes choose among its matrix's levels. The rows' scales are applied to the sums.
template <int Bits> struct Codes {
  static constexpr int kColumns = kCodedColumns;
  // Repeated to fill the table, so that the bits above a code need no masking.
  Floats table[kPanelVectors];

  INLINE explicit Codes(const Matrix& matrix) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) table[v] = load(matrix.levels + v * kLanes);
  }

  INLINE Floats level(const uint8_t* lines, int index, int vector) const {
    const int bit = index * Bits;
    Words code = line(lines, bit / 32, vector) >> bit % 32;
    if (bit % 32 + Bits > 32) code |= line(lines, bit / 32 + 1, vector) << (32 - bit % 32);
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)code, table[0]);
#elif defined(__AVX2__)
    if (Bits <= 2) return _mm256_permutevar_ps(table[0], (__m256i)code);  // on AMD, far quicker than across halves
    const Floats low = _mm256_permutevar8x32_ps(table[0], (__m256i)code);
    if (Bits < 4) return low;
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(table[1], (__m256i)code), (__m256)(code << 28));
#else
    const float* levels = reinterpret_cast<const float*>(table);
    return Floats{levels[code[0] & 15], levels[code[1] & 15], levels[code[2] & 15], levels[code[3] & 15]};
#endif
  }
};

template <int Bits> struct Dense : Codes<Bits> {
  static constexpr int kLines = Bits;
  using Codes<Bits>::Codes;
  INLINE Floats get(const uint8_t* step, int column, int vector) const { return this->level(step, column, vector); }
};

template <int Bits> struct Sparse : Codes<Bits> {
  static constexpr int kLines = 1 + Bits / 2;
  using Codes<Bits>::Codes;
  INLINE Floats get(const uint8_t* step, int column, int vector) const {
    const int kept = column / 4 * 2;
    const Words places = line(step, 0, vector) >> 2 * kept;
    const Floats first = this->level(step + kLineBytes, kept, vector);
    const Floats second = this->level(step + kLineBytes, kept + 1, vector);
    const uint32_t place = column % 4;
    return (places & 3) == place ? first : (places >> 2 & 3) == place ? second : Floats{};
  }
};

template <class Body> INLINE void with_reader(const Matrix& matrix, Body body) {
  switch (matrix.format) {
    case Format::f32: return body(F32{});
    case Format::bf16: return body(Bf16{});
    case Format::f16: return body(F16{});
    case Format::int8: return body(Int8{});
    case Format::fp8: return body(Fp8{});
    case Format::int4: return body(Int4<64>{});
    case Format::int4g32: return body(Int4<32>{});
    case Format::fp4: return body(Fp4{});
    case Format::dense1: return body(Dense<1>(matrix));
    case Format::dense2: return body(Dense<2>(matrix));
    case Format::dense3: return body(Dense<3>(matrix));
    case Format::dense4: return body(Dense<4>(matrix));
    case Format::sparse2: return body(Sparse<2>(matrix));
    case Format::sparse4: return body(Sparse<4>(matrix));
  }
}

}  // namespace sublet::SUBLET_ISA
