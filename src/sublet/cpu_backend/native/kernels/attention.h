// Attention over paged KV. The queries of a tile share a KV head, so each block is read once for all.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

// How many blocks of keys, or panels of a value, one tile of queries can sum in registers.
constexpr int kAttentionPanels = kLanes == 16 ? 4 : 1;
constexpr Size kShortTokens = 512;

INLINE uint16_t* keys_of(const KvHead& head, Size block) {
  return head.first_block + head.blocks[block] * head.block_stride;
}
INLINE uint16_t* values_of(const KvHead& head, Size block) { return keys_of(head, block) + head.width * kBlockTokens; }

void store_kv(const KvHead& head, Size position, const float* key, const float* value) {
  const Size block = position / kBlockTokens, token = position % kBlockTokens;
  uint16_t* const keys = keys_of(head, block) + token;
  uint16_t* const values = values_of(head, block) + token * head.width;
  for (Size at = 0; at < head.width; at += kLanes) {
    const Halves halves = narrow(load_some(key + at, head.size - at));
    UNROLL for (int lane = 0; lane < kLanes; lane++) keys[(at + lane) * kBlockTokens] = halves[lane];
    store(values + at, narrow(load_some(value + at, head.size - at)));
  }
}

// A tile's rows in scratch: each query's vector, and its scores by position.
struct Scores {
  float *vectors, *rows;
  Size vector_stride, stride;
  Size first, last;  // the positions that any of the queries attends to
};

template <int Rows> void score_keys(const KvHead& head, const Scores& scores) {
  constexpr int kVectors = kAttentionPanels * kPanelVectors;
  const Size last_block = scores.last / kBlockTokens;
  // A short context's values are fetched with its keys, as they are too few to get a stream going.
  const Size values = scores.last - scores.first < kShortTokens ? head.width * kBlockTokens : 0;
  for (Size block = scores.first / kBlockTokens; block <= last_block; block += kAttentionPanels) {
    // Past the end the last block is read again, and its scores are never looked at.
    const uint16_t *keys[kAttentionPanels], *next[kAttentionPanels];
    UNROLL for (int p = 0; p < kAttentionPanels; p++) {
      keys[p] = keys_of(head, least(block + p, last_block));
      next[p] = keys_of(head, least(block + p + kAttentionPanels, last_block));
    }
    Tile<Rows, kVectors> tile;
    for (Size pair = 0; pair < head.size; pair += 2) {
      UNROLL for (int p = 0; p < kAttentionPanels; p++) __builtin_prefetch(next[p] + pair * kBlockTokens);
      UNROLL for (int p = 0; p < kAttentionPanels; p++)
        __builtin_prefetch(keys[p] + values + pair * kBlockTokens, 0, 2);
      UNROLL for (int half = 0; half < 2; half++) {
        Floats weights[kVectors];
        const Size column = (pair + half) * kBlockTokens;
        UNROLL for (int v = 0; v < kVectors; v++)
          weights[v] = widen(load<Halves>(keys[v / kPanelVectors] + column + v % kPanelVectors * kLanes));
        tile.add(Column{scores.vectors + pair + half, scores.vector_stride}, weights);
      }
    }
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVectors; v++)
      store(scores.rows + r * scores.stride + block * kBlockTokens + v * kLanes, tile.sums[r][v]);
  }
}

// Turns a query's scores into weights, zero outside its own positions, and gives their sum. Lanes
// follow absolute positions, so the sum does not depend on the tile's other queries.
INLINE float exponentiate(float* row, const Query& query, const Scores& scores) {
  const Size begin = scores.first / kLanes * kLanes, end = (scores.last / kLanes + 1) * kLanes;
  for (Size at = begin; at < query.first; at++) row[at] = -kInfinity;
  for (Size at = query.last + 1; at < end; at++) row[at] = -kInfinity;
  Floats peaks = splat(-kInfinity), sums = {};
  for (Size at = begin; at < end; at += kLanes) peaks = most(peaks, load(row + at));
  const float peak = largest(peaks);
  for (Size at = begin; at < end; at += kLanes) {
    const Floats weights = exp(load(row + at) - peak);
    store(row + at, weights);
    sums += weights;
  }
  return total(sums) + (query.sink ? __builtin_expf(*query.sink - peak) : 0);
}

// Reads no position past the tile's last: what a block held before may be anything, even NaN.
template <int Rows, int Width> void mix_values(const KvHead& head, const Scores& scores, Size at) {
  constexpr int kVectors = Width * kPanelVectors;
  const Size last_block = scores.last / kBlockTokens;
  Tile<Rows, kVectors> tile;
  for (Size position = scores.first; position <= scores.last;) {
    const Size block = position / kBlockTokens, end = least((block + 1) * kBlockTokens, scores.last + 1);
    const uint16_t* value = values_of(head, block) + position % kBlockTokens * head.width + at;
    const Size ahead = keys_of(head, least(block + 2, last_block)) - keys_of(head, block);
    for (; position < end; position++, value += head.width) {
      Floats weights[kVectors];
      UNROLL for (int p = 0; p < Width; p += 2) __builtin_prefetch(value + ahead + p * kPanelRows);
      UNROLL for (int v = 0; v < kVectors; v++) weights[v] = widen(load<Halves>(value + v * kLanes));
      tile.add(Column{scores.rows + position, scores.stride}, weights);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVectors; v++)
    store(scores.vectors + r * scores.vector_stride + at + v * kLanes, tile.sums[r][v]);
}

// The queries come in order of position.
void attend(const KvHead& head, const Query* queries, Size count, float* scratch) {
  const Size first = queries[0].first, last = queries[count - 1].last, vector_stride = padded(head.width);
  const Scores scores{scratch, scratch + kTileQueries * vector_stride, vector_stride, padded(last), first, last};
  const float scale = 1 / __builtin_sqrtf(head.size);
  float sums[kTileQueries];
  for (Size r = 0; r < count; r++)
    for (Size at = 0; at < head.size; at++) scores.vectors[r * vector_stride + at] = queries[r].vector[at] * scale;
  with_count<kTileQueries>(count, [&]<int Rows>() {
    score_keys<Rows>(head, scores);
    for (Size r = 0; r < Rows; r++) sums[r] = exponentiate(scores.rows + r * scores.stride, queries[r], scores);
    Size at = 0;
    for (; at + kAttentionPanels * kPanelRows <= head.width; at += kAttentionPanels * kPanelRows)
      mix_values<Rows, kAttentionPanels>(head, scores, at);
    for (; at < head.width; at += kPanelRows) mix_values<Rows, 1>(head, scores, at);
  });
  for (Size r = 0; r < count; r++)
    for (Size at = 0; at < head.size; at++) queries[r].out[at] = scores.vectors[r * vector_stride + at] * (1 / sums[r]);
}

}  // namespace sublet::SUBLET_ISA
