// Products of narrowed activations: an instruction takes four columns in 8 bits, or two in 16.
#pragma once

#include "tiles.h"

#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
#define SUBLET_DOTS 1
#endif

namespace sublet::SUBLET_ISA {

#if SUBLET_DOTS
template <class Code> struct Group {
  static constexpr int kMostCode = (1 << (8 * sizeof(Code) - 1)) - 1;
  Code codes[kGroupColumns];
  float scale;
  int32_t offset;  // takes out the 128 that was added to every weight
};

#if defined(__AVX512VNNI__)
using QuantizedGroup = Group<int8_t>;

INLINE void store_codes(int8_t* to, Ints codes) { store(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)codes)); }

template <int Rows, int Width>
INLINE void add_dots(Ints (&dots)[Rows][Width], const uint8_t* step, Size bytes, Size ahead, const QuantizedGroup* x,
                     Size groups) {
  UNROLL for (int quad = 0; quad < kGroupColumns / 4; quad++) {
    Words weights[Width];
    UNROLL for (int p = 0; p < Width; p++) {
      __builtin_prefetch(step + p * bytes + (1 + quad) * kLineBytes + ahead);
      weights[p] = line(step + p * bytes, 1 + quad, 0);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Ints input = load<int32_t>(x[r * groups].codes + 4 * quad) + Ints{};
      // As an intrinsic, GCC copies every sum to another register and back.
      UNROLL for (int p = 0; p < Width; p++)
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(dots[r][p]) : "v"(weights[p]), "v"(input));
    }
  }
}
#else
// AVX2's product of bytes saturates, and avoiding that takes as long as a product of 16 bits.
using QuantizedGroup = Group<int16_t>;

// Of each four columns the even ones come first, as a mask and a shift part the weights that way.
INLINE void store_codes(int16_t* to, Ints codes) {
  const __m256i parted = _mm256_shuffle_epi32((__m256i)codes, _MM_SHUFFLE(3, 1, 2, 0));
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(parted), _mm256_extracti128_si256(parted, 1)));
}

template <int Rows, int Width, int Vectors>
INLINE void add_dots(Ints (&dots)[Rows][Vectors], const uint8_t* step, Size bytes, Size ahead, const QuantizedGroup* x,
                     Size groups) {
  UNROLL for (int quad = 0; quad < kGroupColumns / 4; quad++) {
    UNROLL for (int p = 0; p < Width; p++) __builtin_prefetch(step + p * bytes + (1 + quad) * kLineBytes + ahead);
    UNROLL for (int odd = 0; odd < 2; odd++) {
      Words weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) {
        const Words four = line(step + v / kPanelVectors * bytes, 1 + quad, v % kPanelVectors);
        weights[v] = odd ? (Words)_mm256_srli_epi16((__m256i)four, 8) : four & 0x00ff00ff;
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints input = load<int32_t>(x[r * groups].codes + 4 * quad + 2 * odd) + Ints{};
        UNROLL for (int v = 0; v < Vectors; v++) {
          Ints pairs;  // in assembly for the reason that `add_product` gives
          asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                       : "+x"(dots[r][v]), "=&x"(pairs)
                       : "x"(weights[v]), "x"(input));
        }
      }
    }
  }
}
#endif

void quantize_groups(const float* x, Size groups, void* to) {
  QuantizedGroup* const out = static_cast<QuantizedGroup*>(to);
  for (Size group = 0; group < groups; group++, x += kGroupColumns) {
    const float scale = group_scale<kGroupColumns>(x, QuantizedGroup::kMostCode);
    Words sums = {};  // unsigned, as the codes of a group that is not finite can be anything
    UNROLL for (int at = 0; at < kGroupColumns; at += kLanes) {
      const Ints codes = __builtin_convertvector(rounded(load(x + at) * (1 / scale)), Ints);
      store_codes(out[group].codes + at, codes);
      sums += (Words)codes;
    }
    out[group].scale = scale, out[group].offset = -128 * total(sums);
  }
}

template <int Rows, int Width>
__attribute__((noinline)) void int8_tile(const Product& product, const Panels& panels, Fetcher& fetcher, Size panel,
                                         Size row) {
  constexpr int kVectors = Width * kPanelVectors;
  const Size groups = panels.steps, bytes = panels.bytes;
  const QuantizedGroup* x = static_cast<const QuantizedGroup*>(product.quantized) + row * groups;
  Tile<Rows, kVectors> tile;
  for_steps<Width, Int8::kLines * kLineBytes>(panels, panel, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    Ints dots[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVectors; v++)
      dots[r][v] = x[r * groups].offset + Ints{};
    add_dots<Rows, Width>(dots, step, bytes, ahead, x, groups);
    UNROLL for (int v = 0; v < kVectors; v++) {
      const uint8_t* const first = step + v / kPanelVectors * bytes;
      if (v % kPanelVectors == 0) __builtin_prefetch(first + ahead);
      const Floats scales = (Floats)line(first, 0, v % kPanelVectors);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Floats dot = __builtin_convertvector(dots[r][v], Floats);
        tile.sums[r][v] = fma(dot, scales * x[r * groups].scale, tile.sums[r][v]);
      }
    }
    x++;
  });
  write(tile, product, row, panels.first_output + panel * kPanelRows);
}

#if defined(__AVX512VNNI__)
// The bfloat16 instructions are in assembly, so that the compiler uses them nowhere else: this
// code also serves CPUs that lack them.
void round(const float* x, Size count, uint16_t* out) {
  for (Size at = 0; at < count; at += kLanes) {
    Halves halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(load(x + at)));
    store(out + at, halves);
  }
}

template <int Rows, int Width>
__attribute__((noinline)) void bf16_tile(const Product& product, const Panels& panels, Fetcher& fetcher, Size panel,
                                         Size row) {
  const Size stride = product.x_stride, bytes = panels.bytes;
  const uint16_t* x = product.rounded + row * stride;
  Tile<Rows, Width> tile;
  for_steps<Width, kLineBytes>(panels, panel, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    Words weights[Width];
    UNROLL for (int p = 0; p < Width; p++) {
      __builtin_prefetch(step + p * bytes + ahead);
      weights[p] = line(step + p * bytes, 0, 0);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Words pair = load<uint32_t>(x + r * stride) + Words{};
      UNROLL for (int p = 0; p < Width; p++) {
        Floats sum = tile.sums[r][p];
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights[p]), "v"(pair));
        tile.sums[r][p] = sum;
      }
    }
    x += 2;
    asm("" : "+r"(x));
  });
  write(tile, product, row, panels.first_output + panel * kPanelRows);
}
#endif

INLINE void dot_panels(const Product& product, const Panels& panels, Fetcher& fetcher) {
  if (product.quantized)
    for_tiles<4>(product, panels, fetcher, [&]<int Rows, int Width>(Size panel, Size row) {
      int8_tile<Rows, Width>(product, panels, fetcher, panel, row);
    });
#if defined(__AVX512VNNI__)
  else
    for_tiles<8>(product, panels, fetcher, [&]<int Rows, int Width>(Size panel, Size row) {
      bf16_tile<Rows, Width>(product, panels, fetcher, panel, row);
    });
#endif
}
#endif

}  // namespace sublet::SUBLET_ISA
