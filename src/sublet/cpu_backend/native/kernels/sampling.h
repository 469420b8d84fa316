// Drawing a token. Nothing is sorted, so the cost is the same however flat the distribution is.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

// NaN if any logit is not finite.
INLINE float peak_of(const float* logits, Size count) {
  Floats peaks = splat(-kInfinity), poison = {};
  for (Size at = 0; at < count; at += kLanes) {
    const Floats values = load_some(logits + at, count - at, logits[0]);
    peaks = most(peaks, values);
    poison += values - values;
  }
  return largest(peaks) + total(poison);
}

// Weights relative to the likeliest token's, with zeros after them up to a whole vector.
INLINE void weigh(const float* logits, Size count, float peak, float temperature, float* weights) {
  for (Size at = 0; at < count; at += kLanes)
    store(weights + at, exp((load_some(logits + at, count - at, -kInfinity) - peak) / temperature));
}

// The total of `value` over the weights that are at least `floor`.
template <class Value> INLINE float measure(const float* weights, Size count, float floor, Value value) {
  Floats sums = {};
  for (Size at = 0; at < count; at += kLanes) {
    const Floats some = load(weights + at);
    sums += some >= floor ? value(some) : Floats{};
  }
  return total(sums);
}

// The highest floor, from `floor` up to 1, that keeps a measure of `goal`. Positive floats are
// ordered as their bits are, so this is a binary search of 30 rounds.
template <class Value>
INLINE float raise_floor(const float* weights, Size count, float floor, float goal, Value value) {
  const float one = 1;
  uint32_t low = load<uint32_t>(&floor), high = load<uint32_t>(&one);
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (measure(weights, count, load<float>(&middle), value) >= goal) low = middle;
    else high = middle - 1;
  }
  return load<float>(&low);
}

constexpr auto kByWeight = [](Floats weights) { return weights; };
constexpr auto kByCount = [](Floats) { return splat(1); };

// The token at which the running total of the kept weights passes `uniform` of the whole.
INLINE Size pick(const float* weights, Size count, float floor, double uniform) {
  constexpr Size kChunk = 256;
  const auto mass = [&](Size at) { return measure(weights + at, least(kChunk, count - at), floor, kByWeight); };
  double whole = 0;
  Size last_chunk = 0, chunk = 0, token = 0;
  for (Size at = 0; at < count; at += kChunk)
    if (const float part = mass(at); part > 0) whole += part, last_chunk = at;
  double left = uniform * whole;
  for (; chunk < last_chunk && left >= mass(chunk); chunk += kChunk) left -= mass(chunk);
  for (Size at = chunk; at < least(chunk + kChunk, count) && left >= 0; at++)
    if (weights[at] >= floor) token = at, left -= weights[at];
  return token;
}

Size sample(const SamplingMetadata& row, float* weights) {
  const Size count = row.count;
  const float peak = peak_of(row.logits, count);
  if (peak != peak) return -1;
  if (row.temperature == 0) {
    Size token = 0;
    while (row.logits[token] != peak) token++;
    return token;
  }
  weigh(row.logits, count, peak, row.temperature, weights);
  float floor = 1e-30f;
  if (row.top_k > 0) floor = raise_floor(weights, count, floor, row.top_k, kByCount);
  if (row.top_p < 1)
    floor = raise_floor(weights, count, floor, row.top_p * measure(weights, count, floor, kByWeight), kByWeight);
  return pick(weights, count, most(floor, least(row.min_p, 1.f)), row.uniform);
}

float log_sum_exp(const float* logits, Size count, float* weights) {
  const float peak = peak_of(logits, count);
  if (peak != peak) return peak;
  weigh(logits, count, peak, 1, weights);
  return peak + __builtin_logf(measure(weights, count, 0, kByWeight));
}

}  // namespace sublet::SUBLET_ISA
