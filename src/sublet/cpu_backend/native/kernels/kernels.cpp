// One instruction set's table of kernels. CMakeLists.txt names the set in SUBLET_ISA.
#include "attention.h"
#include "delta_rule.h"
#include "products.h"
#include "rowwise.h"
#include "sampling.h"

#define QUOTE(word) #word
#define NAME(word) QUOTE(word)

namespace sublet::SUBLET_ISA {

constexpr int kChains = 12;  // independent sums, enough to hide an addition's latency

double burn(Size rounds) {
  Floats sums[kChains];
  UNROLL for (int chain = 0; chain < kChains; chain++) sums[chain] = splat(chain + rounds);
  for (Size round = 0; round < rounds; round++)
    UNROLL for (int chain = 0; chain < kChains; chain++) sums[chain] = fma(sums[chain], splat(0.5f), splat(1));
  UNROLL for (int chain = 1; chain < kChains; chain++) sums[0] += sums[chain];
  return total(sums[0]) > 0 ? 2.0 * kLanes * kChains * rounds : 0;
}

float sum(const float* values, Size count) {
  Floats sums[4] = {};
  const Size part = count / 4 / kLanes * kLanes;
  for (Size at = 0; at < part; at += kLanes)
    UNROLL for (int stream = 0; stream < 4; stream++) {
      __builtin_prefetch(values + stream * part + at + kPrefetchBytes / 4 / sizeof(float));
      sums[stream] += load(values + stream * part + at);
    }
  return total(sums[0] + sums[1] + sums[2] + sums[3]);
}

constexpr Kernels table(const char* name, decltype(Kernels::round) round) {
  return {name,       multiply,   add_row,      quantize,     round,       quantized_bytes, add,      normalize,
          gate<silu>, gate<gelu>, gate_clamped, gate_sigmoid, cap,         modulate,    convolve, delta_rule,
          rotate,     store_kv,   attend,       sample,       log_sum_exp, burn,        sum};
}

extern const Kernels kernels = table(NAME(SUBLET_ISA), nullptr);
#if defined(__AVX512VNNI__)
extern const Kernels bf16_kernels = table("avx512_bf16", round);
#endif

}  // namespace sublet::SUBLET_ISA
