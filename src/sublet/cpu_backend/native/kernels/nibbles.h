// Products of 4-bit weights and 8-bit activations. An instruction takes four columns of each row.
#pragma once

#include "tiles.h"

#if defined(__AVX2__)
namespace sublet::SUBLET_ISA {

// Of each eight columns the even ones come first, as a mask and a shift part the weights that way.
template <int Columns> struct ByteGroup {
  int8_t codes[Columns];
  float scale, sum;  // the sum of what the codes stand for
  int32_t start;     // of a dot product: it takes the weights' centre out of every term
};

// Half a byte is a weight's level plus kCentre. `rest` is what the centre is off by.
template <int Columns> struct Int4Bytes : Int4<Columns> {
  static constexpr int kCentre = 8;
  static constexpr float kUnit = 1;
  static INLINE Words bytes(Words codes) { return codes; }
  static INLINE Floats scales(Words heads) { return (Floats)(heads & 0xffffff00); }
  static INLINE Floats add_rest(Floats dots, Words heads, float sum) {
    return fma(__builtin_convertvector(kCentre - (Ints)(heads & 0xff), Floats), splat(sum), dots);
  }
};

// Twice E2M1's levels are integers.
struct Fp4Bytes : Fp4 {
  static constexpr int kCentre = 12;
  static constexpr float kUnit = 0.5f;
  static INLINE Words bytes(Words codes) {
    const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#if defined(__AVX512F__)
    return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, table), (__m512i)codes);
#else
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)codes);
#endif
  }
  static INLINE Floats scales(Words heads) { return (Floats)heads; }
  static INLINE Floats add_rest(Floats dots, Words, float) { return dots; }
};

// The additions are in assembly for the reason that `add_product` gives.
#if defined(__AVX512VNNI__)
INLINE int32_t start_of(int32_t low, int32_t high) { return low + high; }
INLINE void add_quads(Ints& dots, Words weights, Ints input) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(weights), "v"(input));
}
INLINE Ints joined(Ints dots) { return dots; }
#else
// A row's sum is two of 16 bits. They may wrap on the way, but about the centre neither can end
// past 32 * 8 * 127, so a whole group is summed before they are widened.
INLINE int32_t start_of(int32_t low, int32_t high) { return uint16_t(low) | uint32_t(high) << 16; }
INLINE void add_quads(Ints& dots, Words weights, Ints input) {
  Ints pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(dots), "=&v"(pairs) : "v"(weights), "v"(input));
}
INLINE Ints joined(Ints dots) {
  asm("vpmaddwd %1, %0, %0" : "+v"(dots) : "vm"(0x00010001 + Ints{}));
  return dots;
}
#endif

INLINE void store_parted(int8_t* to, Ints codes) {
  const __m128i parted = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
#if defined(__AVX512F__)
  store(to, _mm_shuffle_epi8(_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)codes), parted));
#else
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)codes), _mm256_extracti128_si256((__m256i)codes, 1));
  store(to, _mm_cvtsi128_si64(_mm_shuffle_epi8(_mm_packs_epi16(shorts, shorts), parted)));
#endif
}

template <class Weights> void quantize_bytes(const float* x, Size groups, void* to) {
  constexpr int kColumns = Weights::kColumns;
  auto* const out = static_cast<ByteGroup<kColumns>*>(to);
  for (Size group = 0; group < groups; group++, x += kColumns) {
    const float scale = group_scale<kColumns>(x, 127);
    Words sums = {};  // unsigned, as the codes of a group that is not finite can be anything
    UNROLL for (int at = 0; at < kColumns; at += kLanes) {
      const Ints codes = __builtin_convertvector(rounded(load(x + at) * (1 / scale)), Ints);
      store_parted(out[group].codes + at, codes);
      sums += (Words)codes;
    }
    // The first four of each eight columns go to the low sum.
    sums += partners<1>(sums), sums += partners<2>(sums);
    if constexpr (kLanes == 16) sums += partners<kLanes / 2>(sums);
    const uint32_t halves[2] = {sums[0], sums[4]};
    out[group].scale = scale * Weights::kUnit, out[group].sum = scale * int32_t(halves[0] + halves[1]);
    out[group].start = start_of(-Weights::kCentre * halves[0], -Weights::kCentre * halves[1]);
  }
}

template <int Rows, int Width, class Weights>
__attribute__((noinline)) void nibble_tile(const Product& product, const Panels& panels, Fetcher& fetcher, Size panel,
                                           Size row) {
  constexpr int kVectors = Width * kPanelVectors;
  const Size groups = panels.steps, bytes = panels.bytes;
  const auto* x = static_cast<const ByteGroup<Weights::kColumns>*>(product.quantized) + row * groups;
  Tile<Rows, kVectors> tile;
  for_steps<Width, Weights::kLines * kLineBytes>(panels, panel, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    Ints dots[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVectors; v++)
      dots[r][v] = x[r * groups].start + Ints{};
    UNROLL for (int at = 1; at < Weights::kLines; at++) {
      UNROLL for (int p = 0; p < Width; p++) __builtin_prefetch(step + p * bytes + at * kLineBytes + ahead);
      UNROLL for (int odd = 0; odd < 2; odd++) {
        Words weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) {
          const Words eight = line(step + v / kPanelVectors * bytes, at, v % kPanelVectors);
          weights[v] = Weights::bytes(eight >> 4 * odd & 0x0f0f0f0f);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          const Ints input = load<int32_t>(x[r * groups].codes + 8 * (at - 1) + 4 * odd) + Ints{};
          UNROLL for (int v = 0; v < kVectors; v++) add_quads(dots[r][v], weights[v], input);
        }
        asm volatile("" ::: "memory");  // or the line is kept for its odd half, in a register too many
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      const uint8_t* const first = step + v / kPanelVectors * bytes;
      if (v % kPanelVectors == 0) __builtin_prefetch(first + ahead);
      const Words heads = line(first, 0, v % kPanelVectors);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Floats dot = __builtin_convertvector(joined(dots[r][v]), Floats) * x[r * groups].scale;
        tile.sums[r][v] = fma(Weights::add_rest(dot, heads, x[r * groups].sum), Weights::scales(heads), tile.sums[r][v]);
      }
    }
    x++;
  });
  write(tile, product, row, panels.first_output + panel * kPanelRows);
}

// Calls `body(weights)` if the format is one of these.
template <class Body> INLINE bool with_nibbles(Format format, Body body) {
  if (format == Format::int4) body(Int4Bytes<64>{});
  else if (format == Format::int4g32) body(Int4Bytes<32>{});
  else if (format == Format::fp4) body(Fp4Bytes{});
  else return false;
  return true;
}

}  // namespace sublet::SUBLET_ISA
#endif
