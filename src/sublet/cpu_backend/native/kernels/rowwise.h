// The small operations between products, each on one row.
#pragma once

#include "simd.h"

namespace sublet::SUBLET_ISA {

void add(float* x, const float* update, float factor, Size count) {
  for (Size at = 0; at < count; at++) x[at] += factor * update[at];
}

void normalize(const float* x, const float* weight, float offset, Size count, float epsilon, float* out) {
  Floats squares = {};
  for (Size at = 0; at < count; at += kLanes) {
    const Floats values = load_some(x + at, count - at);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / __builtin_sqrtf(total(squares) / count + epsilon);
  for (Size at = 0; at < count; at++) out[at] = x[at] * scale * (offset + weight[at]);
}

// The inputs of the sigmoid that makes SiLU, and GELU in its tanh form.
INLINE Floats silu(Floats x) { return x; }
INLINE Floats gelu(Floats x) { return 1.59576912f * (x + 0.044715f * x * x * x); }

// The activation of one half, times the other.
template <Floats Logit(Floats)> void gate(const float* gate, const float* up, Size count, float* out) {
  for (Size at = 0; at < count; at += kLanes) {
    const Floats values = load_some(gate + at, count - at);
    store_some(out + at, count - at, values / (1 + exp(-Logit(values))) * load_some(up + at, count - at));
  }
}

// As in models/spec.py. A NaN passes both bounds.
void gate_clamped(const float* gate, const float* up, Size count, float* out) {
  for (Size at = 0; at < count; at += kLanes) {
    const Floats gates = least(splat(7), load_some(gate + at, count - at));
    const Floats ups = most(splat(-7), least(splat(7), load_some(up + at, count - at)));
    store_some(out + at, count - at, gates / (1 + exp(-1.702f * gates)) * (ups + 1));
  }
}

void gate_sigmoid(const float* gate, const float* up, Size count, float* out) {
  for (Size at = 0; at < count; at += kLanes)
    store_some(out + at, count - at, load_some(up + at, count - at) / (1 + exp(-load_some(gate + at, count - at))));
}

void cap(float* x, float limit, Size count) {
  for (Size at = 0; at < count; at += kLanes)
    store_some(x + at, count - at, limit * (2 / (1 + exp(load_some(x + at, count - at) * (-2 / limit))) - 1));
}

void modulate(float* x, const float* factors, Size count) {
  for (Size at = 0; at < count; at++) x[at] *= factors[at];
}

void convolve(const float* const* inputs, const float* filter, Size stride, Size taps, Size count, float* out) {
  for (Size at = 0; at < count; at += kLanes) {
    const Size left = count - at;
    Floats sum = load_some(filter + taps * stride + at, left);
    for (Size tap = 0; tap < taps; tap++)
      sum = fma(load_some(inputs[tap] + at, left), load_some(filter + tap * stride + at, left), sum);
    store_some(out + at, left, sum);
  }
}

void rotate(float* head, const float* cosines, const float* sines, Size pairs) {
  for (Size at = 0; at < pairs; at += kLanes) {
    const Size left = pairs - at;
    const Floats low = load_some(head + at, left), high = load_some(head + pairs + at, left);
    const Floats cosine = load_some(cosines + at, left), sine = load_some(sines + at, left);
    store_some(head + at, left, low * cosine - high * sine);
    store_some(head + pairs + at, left, high * cosine + low * sine);
  }
}

}  // namespace sublet::SUBLET_ISA
