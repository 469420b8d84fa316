// The gated delta rule, for a chunk of one head's tokens.
//
// The state's columns do not meet, so a strip of them stays in the nearest cache for the whole chunk.
// One sweep of it updates it, reads it for the query, and reads it for the next token's key. The usual
// chunked form multiplies matrices instead, and its sums depend on where the chunk begins. Here they
// do not, so a token's result is the same in a prompt, in a decode step and after any snapshot.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

constexpr int kStripVectors = 4;
static_assert(kDeltaColumns % (kStripVectors * kLanes) == 0);

struct Strip {
  float* first;
  Size stride, rows;
  Size column, end;                    // of a value: the strip's first, and their number in all
  Floats recalled[kStripVectors] = {};  // for the next token's key

  INLINE void recall(const float* key) {
    for (Size row = 0; row < rows; row++)
      UNROLL for (int v = 0; v < kStripVectors; v++)
        add_product(recalled[v], load(first + row * stride + v * kLanes), splat(key[row]));
  }

  template <bool Recalls> INLINE void update(const DeltaToken& token, const float* next_key) {
    const auto [query, key, value, out, decay, beta] = token;
    Floats change[kStripVectors], sums[kStripVectors] = {};
    UNROLL for (int v = 0; v < kStripVectors; v++) {
      const Size at = least(column + v * kLanes, end);
      change[v] = (load_some(value + at, end - at) - recalled[v] * decay) * beta;
      recalled[v] = Floats{};
    }
    for (Size row = 0; row < rows; row++) {
      const Floats keys = splat(key[row]), queries = splat(query[row]);
      const Floats next_keys = splat(Recalls ? next_key[row] : 0);
      UNROLL for (int v = 0; v < kStripVectors; v++) {
        float* const place = first + row * stride + v * kLanes;
        const Floats updated = fma(keys, change[v], load(place) * decay);
        store(place, updated);
        add_product(sums[v], updated, queries);
        if (Recalls) add_product(recalled[v], updated, next_keys);
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; v++) {
      const Size at = least(column + v * kLanes, end);
      store_some(out + at, end - at, sums[v]);
    }
  }
};

void delta_rule(const DeltaState& state, const DeltaToken* tokens, Size count) {
  for (Size column = 0; column < state.value_size; column += kStripVectors * kLanes) {
    Strip strip{state.first + column, state.stride, state.key_size, column, state.value_size};
    strip.recall(tokens[0].key);
    for (Size at = 0; at + 1 < count; at++) strip.update<true>(tokens[at], tokens[at + 1].key);
    strip.update<false>(tokens[count - 1], nullptr);
  }
}

}  // namespace sublet::SUBLET_ISA
