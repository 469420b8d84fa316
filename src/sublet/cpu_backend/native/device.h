// The operations of a pass: each checks its arguments, then spreads a kernel over the threads.
#pragma once

#include "metadata.h"
#include "pool.h"

namespace sublet {

// The instruction sets that this CPU can run, best first.
std::vector<const Kernels*> supported_kernels();

// The rows that go to one expert, in rising order, and its weight in each.
struct Queue {
  std::vector<Size> rows;
  std::vector<float> weights;

  // By the expert's number among the factors of each row's variant.
  void scale(const Norm& factors, Size expert, const Segments& batch);
};

using Patches = std::vector<const Patch*>;  // of one param, and null where there is none

// The weight of a norm for each row: its variant's, or else the model's.
std::vector<const float*> norm_weights(const Norm&, const Segments&, Size rows);

class Device {
 public:
  using Ranking = std::vector<std::pair<Size, float>>;

  Device(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads), scratch_(threads) {}

  Rows embed(const std::vector<Size>& tokens, const Linear&, const Segments&);
  Rows linear(const Rows& x, const Linear&, const Segments&);
  // Adds `update`, if any, to `hidden`, and gives the normalised sum.
  Rows norm(Rows& hidden, const Rows* update, const Norm&, const Segments&);
  void add(Rows& hidden, const Rows& update);
  // Normalises `count` heads of each row in place, from `column` on.
  void norm_heads(Rows& qkv, Size column, Size count, const Norm&, const Segments&);
  // Rotates `qkv` in place, stores its keys and values, and attends.
  Rows attend(Rows& qkv, Size layer, const AttentionMetadata&, const Norm* sinks, const Segments*);
  // LFM2's mixer: of each row's thirds B, C and x, gives C times the causal convolution of B x. Uses `gated` up.
  Rows convolve(Rows& gated, const Filter&, Size layer, const StateMetadata&, const Segments&);
  // The next three are as in engine/ops.py.
  Rows delta_rule(const Rows& x, const Filter&, const Norm& rate, const Norm& step, Size key_heads, Size layer,
                  const StateMetadata&, const Segments&);
  std::pair<Rows, Rows> split_gates(const Rows& qkv, Size heads, Size size);
  void modulate(Rows& x, const Rows& gates, const std::string& activation);
  Rows gate(const Rows& gate_up, const std::string& activation);
  Rows select(const Rows& x, const std::vector<Size>& rows);
  void scale(Rows& x, float factor, std::optional<Size> columns);
  Rows columns(const Rows& x, const std::vector<std::pair<Size, Size>>& spans);
  void scale_by(Rows& x, const Norm& factor, const Segments&);
  void cap(Rows& x, float limit);

  // The experts that any row chose, in rising order, with their queues.
  std::vector<std::pair<Size, Queue>> route(const Rows& scores, Size per_row, bool normalises, float factor);
  // Adds the expert's weighted output for each queued row of `x` to that row of `hidden`.
  void add_expert(Rows& hidden, const Rows& x, const Queue&, const Linear& gate_up, const Linear& down,
                  const Segments&, const std::string& activation);

  std::vector<Size> sample(const std::vector<SamplingMetadata>&);
  // The log-probability of `token`, and the `top` likeliest tokens with theirs.
  std::pair<float, Ranking> score(Vector logits, Size token, Size top);

  double burn(Size rounds);
  double read(Vector values);

 private:
  // One operation runs at a time, with this much scratch for each thread.
  struct Turn {
    Turn(Device& device, Size scratch_floats = 0);
    std::lock_guard<std::mutex> lock;
  };

  decltype(Kernels::gate_silu) gate_of(const std::string& activation) const;
  float* scratch(int thread) const { return (*scratch_[thread])[0]; }
  // Meanwhile, the `wanted` bytes are fetched.
  void multiply(const std::vector<Product>&, const std::vector<Bytes>& wanted = {});
  void multiply_in_step(const std::vector<Product>&);
  void expect_successor(const Linear&);
  void scale_and_shift(Rows& out, const Linear&, const Segments&, const Patches&);
  // The layer's own product, in rows that may be wider than it.
  Rows delegate(const Rows& x, const Linear&, Size width);

  template <class Body> void for_rows(Size count, Body body) {
    constexpr Size kRows = 8;  // fewer are not worth another core's attention
    pool_.run(pieces(count, kRows), [&](Size piece, int thread) {
      for (Size row = piece * kRows; row < std::min(count, (piece + 1) * kRows); row++) body(row, thread);
    });
  }

  const Kernels& kernels_;
  Pool pool_;
  // By a param's number, the matrix that was multiplied next the last time.
  std::vector<Bytes> successors_;
  size_t last_number_ = 0;
  std::vector<std::optional<Rows>> scratch_;
  std::mutex mutex_;
};

}  // namespace sublet
