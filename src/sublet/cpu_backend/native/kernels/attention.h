// Attention over paged KV. The queries of a tile share a KV head, so each block is read once for all.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

// How many blocks of keys, or panels of a value, one tile of queries can sum in registers.
constexpr int kAttentionPanels = kLanes == 16 ? 4 : 1;
constexpr Size kShortTokens = 512;

// A `Code` is the uint16_t of a float16, or an int8_t that its token's scale multiplies.
template <class Code> constexpr bool kIsScaled = sizeof(Code) == 1;
typedef int8_t SignedBytes __attribute__((vector_size(kLanes)));

template <class Code> INLINE Code* keys_of(const KvHead& head, Size block) {
  return reinterpret_cast<Code*>(head.first_block + head.blocks[block] * head.block_stride);
}
template <class Code> INLINE Code* values_of(const KvHead& head, Size block) {
  return keys_of<Code>(head, block) + head.width * kBlockTokens;
}
INLINE uint16_t* key_scales_of(const KvHead& head, Size block) { return values_of<uint16_t>(head, block); }
INLINE uint16_t* value_scales_of(const KvHead& head, Size block) { return key_scales_of(head, block) + kBlockTokens; }

INLINE Floats decode(const uint16_t* codes) { return widen(load<Halves>(codes)); }
INLINE Floats decode(const int8_t* codes) {
#if defined(__AVX512F__)
  const Ints wide = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(codes));
#elif defined(__AVX2__)
  const Ints wide = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(codes)));
#else
  const Ints wide = __builtin_convertvector(load<SignedBytes>(codes), Ints);
#endif
  return __builtin_convertvector(wide, Floats);
}

// Stores the scale of a key or a value, and gives it as stored. A NaN is kept there, as no code can be one.
INLINE float store_scale(const float* x, Size size, uint16_t* to) {
  Floats peaks = {}, poison = {};
  for (Size at = 0; at < size; at += kLanes) {
    const Floats some = load_some(x + at, size - at);
    peaks = most(most(some, -some), peaks);
    poison += some != some ? some : Floats{};
  }
  const Halves scale = narrow(splat(largest(peaks) / 127 + total(poison)));
  *to = scale[0];
  return widen(scale)[0];
}

template <class Code> INLINE auto encode(Floats values, float scale) {
  if constexpr (kIsScaled<Code>) {
    const Floats codes = scale > 0 ? rounded(most(splat(-127), least(splat(127), values / scale))) : Floats{};
    return __builtin_convertvector(__builtin_convertvector(codes, Ints), SignedBytes);
  } else {
    return narrow(values);
  }
}

template <class Code> void store_codes(const KvHead& head, Size position, const float* key, const float* value) {
  const Size block = position / kBlockTokens, token = position % kBlockTokens;
  Code* const keys = keys_of<Code>(head, block) + token;
  Code* const values = values_of<Code>(head, block) + token * head.width;
  const float key_scale = kIsScaled<Code> ? store_scale(key, head.size, key_scales_of(head, block) + token) : 1;
  const float value_scale = kIsScaled<Code> ? store_scale(value, head.size, value_scales_of(head, block) + token) : 1;
  for (Size at = 0; at < head.width; at += kLanes) {
    const auto codes = encode<Code>(load_some(key + at, head.size - at), key_scale);
    UNROLL for (int lane = 0; lane < kLanes; lane++) keys[(at + lane) * kBlockTokens] = codes[lane];
    store(values + at, encode<Code>(load_some(value + at, head.size - at), value_scale));
  }
}

void store_kv(const KvHead& head, Size position, const float* key, const float* value) {
  (head.is_8_bit ? store_codes<int8_t> : store_codes<uint16_t>)(head, position, key, value);
}

// A tile's rows in scratch: each query's vector, and its scores by position.
struct Scores {
  float *vectors, *rows;
  Size vector_stride, stride;
  Size first, last;  // the positions that any of the queries attends to
};

template <class Code, int Rows> void score_keys(const KvHead& head, const Scores& scores) {
  constexpr int kVectors = kAttentionPanels * kPanelVectors;
  const Size last_block = scores.last / kBlockTokens;
  // A short context's values are fetched with its keys, as they are too few to get a stream going.
  const Size values = scores.last - scores.first < kShortTokens ? head.width * kBlockTokens : 0;
  for (Size block = scores.first / kBlockTokens; block <= last_block; block += kAttentionPanels) {
    // Past the end the last block is read again, and its scores are never looked at.
    const Code *keys[kAttentionPanels], *next[kAttentionPanels];
    UNROLL for (int p = 0; p < kAttentionPanels; p++) {
      keys[p] = keys_of<Code>(head, least(block + p, last_block));
      next[p] = keys_of<Code>(head, least(block + p + kAttentionPanels, last_block));
    }
    if constexpr (kIsScaled<Code>)
      UNROLL for (int p = 0; p < kAttentionPanels; p++) __builtin_prefetch(next[p] + 2 * head.width * kBlockTokens);
    Tile<Rows, kVectors> tile;
    for (Size pair = 0; pair < head.size; pair += 2) {
      UNROLL for (int p = 0; p < kAttentionPanels; p++) __builtin_prefetch(next[p] + pair * kBlockTokens);
      UNROLL for (int p = 0; p < kAttentionPanels; p++)
        __builtin_prefetch(keys[p] + values + pair * kBlockTokens, 0, 2);
      UNROLL for (int half = 0; half < 2; half++) {
        Floats weights[kVectors];
        const Size column = (pair + half) * kBlockTokens;
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = decode(keys[v / kPanelVectors] + column + v % kPanelVectors * kLanes);
        tile.add(Column{scores.vectors + pair + half, scores.vector_stride}, weights);
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      const uint16_t* const scales = key_scales_of(head, least(block + v / kPanelVectors, last_block));
      const Floats scale = kIsScaled<Code> ? decode(scales + v % kPanelVectors * kLanes) : splat(1);
      UNROLL for (int r = 0; r < Rows; r++)
        store(scores.rows + r * scores.stride + block * kBlockTokens + v * kLanes, tile.sums[r][v] * scale);
    }
  }
}

// Turns a query's scores into weights, zero outside its own positions, and gives their sum. Lanes
// follow absolute positions, so the sum does not depend on the tile's other queries. The
// weights then take the values' scales.
template <class Code> INLINE float exponentiate(const KvHead& head, float* row, const Query& query, const Scores& scores) {
  const Size begin = scores.first / kLanes * kLanes, end = (scores.last / kLanes + 1) * kLanes;
  for (Size at = begin; at < query.first; at++) row[at] = -kInfinity;
  for (Size at = query.last + 1; at < end; at++) row[at] = -kInfinity;
  Floats peaks = splat(-kInfinity), sums = {};
  for (Size at = begin; at < end; at += kLanes) peaks = most(peaks, load(row + at));
  const float peak = largest(peaks);
  for (Size at = begin; at < end; at += kLanes) {
    const Floats weights = exp(load(row + at) - peak);
    const uint16_t* const scales = value_scales_of(head, at / kBlockTokens) + at % kBlockTokens;
    store(row + at, kIsScaled<Code> ? weights * decode(scales) : weights);
    sums += weights;
  }
  return total(sums) + (query.sink ? __builtin_expf(*query.sink - peak) : 0);
}

// Reads no position past the tile's last: what a block held before may be anything, even NaN.
template <class Code, int Rows, int Width> void mix_values(const KvHead& head, const Scores& scores, Size at) {
  constexpr int kVectors = Width * kPanelVectors, kLinePanels = kLineBytes / sizeof(Code) / kPanelRows;
  constexpr int kBlocksAhead = 4 / sizeof(Code);
  const Size last_block = scores.last / kBlockTokens;
  Tile<Rows, kVectors> tile;
  for (Size position = scores.first; position <= scores.last;) {
    const Size block = position / kBlockTokens, end = least((block + 1) * kBlockTokens, scores.last + 1);
    const Code* value = values_of<Code>(head, block) + position % kBlockTokens * head.width + at;
    const Size ahead = keys_of<Code>(head, least(block + kBlocksAhead, last_block)) - keys_of<Code>(head, block);
    for (; position < end; position++, value += head.width) {
      Floats weights[kVectors];
      UNROLL for (int p = 0; p < Width; p += kLinePanels) __builtin_prefetch(value + ahead + p * kPanelRows);
      UNROLL for (int v = 0; v < kVectors; v++) weights[v] = decode(value + v * kLanes);
      tile.add(Column{scores.rows + position, scores.stride}, weights);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVectors; v++)
    store(scores.vectors + r * scores.vector_stride + at + v * kLanes, tile.sums[r][v]);
}

template <class Code> void attend_codes(const KvHead& head, const Query* queries, Size count, float* scratch) {
  const Size first = queries[0].first, last = queries[count - 1].last, vector_stride = padded(head.width);
  const Scores scores{scratch, scratch + kTileQueries * vector_stride, vector_stride, padded(last), first, last};
  const float scale = 1 / __builtin_sqrtf(head.size);
  float sums[kTileQueries];
  for (Size r = 0; r < count; r++)
    for (Size at = 0; at < head.size; at++) scores.vectors[r * vector_stride + at] = queries[r].vector[at] * scale;
  with_count<kTileQueries>(count, [&]<int Rows>() {
    score_keys<Code, Rows>(head, scores);
    for (Size r = 0; r < Rows; r++)
      sums[r] = exponentiate<Code>(head, scores.rows + r * scores.stride, queries[r], scores);
    Size at = 0;
    for (; at + kAttentionPanels * kPanelRows <= head.width; at += kAttentionPanels * kPanelRows)
      mix_values<Code, Rows, kAttentionPanels>(head, scores, at);
    for (; at < head.width; at += kPanelRows) mix_values<Code, Rows, 1>(head, scores, at);
  });
  for (Size r = 0; r < count; r++)
    for (Size at = 0; at < head.size; at++) queries[r].out[at] = scores.vectors[r * vector_stride + at] * (1 / sums[r]);
}

// The queries come in order of position.
void attend(const KvHead& head, const Query* queries, Size count, float* scratch) {
  (head.is_8_bit ? attend_codes<int8_t> : attend_codes<uint16_t>)(head, queries, count, scratch);
}

}  // namespace sublet::SUBLET_ISA
