#include "device.h"

#include <numeric>

namespace sublet {

std::vector<const float*> norm_weights(const Norm& norm, const Segments& segments, Size rows) {
  require(segments.rows == rows, "the segments do not cover the rows");
  std::vector<const float*> weights;
  for (const Segment& segment : segments.list) {
    const Patch* patch = segment.patch(norm.number);
    require(!patch || patch->scale.size() == norm.weight.size(), "a patch does not fit its norm");
    weights.insert(weights.end(), segment.count, (patch ? patch->scale : norm.weight).data());
  }
  return weights;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni) found.push_back(&avx512_vnni::kernels);
  // They are only known to pay on AMD's cores. Nearly all of Intel's that have them also have AMX.
  if (has_vnni && __builtin_cpu_supports("avx512bf16"))
    found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512_vnni::bf16_kernels);
  if (has_avx512) found.push_back(&avx512::kernels);
  if (has_avx2) found.push_back(&avx2::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

Device::Turn::Turn(Device& device, Size scratch_floats) : lock(device.mutex_) {
  for (std::optional<Rows>& scratch : device.scratch_)
    if (!scratch || scratch->width < scratch_floats) scratch.emplace(1, scratch_floats + scratch_floats / 4 + 1);
}

Rows Device::norm(Rows& hidden, const Rows* update, const Norm& norm, const Segments& segments) {
  require(Size(norm.weight.size()) == hidden.width, "the norm does not fit the rows");
  require(!update || (update->count == hidden.count && update->width == hidden.width),
          "the update does not fit the rows");
  const auto weights = norm_weights(norm, segments, hidden.count);
  const Turn turn(*this);
  Rows out(hidden.count, hidden.width);
  for_rows(hidden.count, [&](Size row, int) {
    if (update) kernels_.add(hidden[row], (*update)[row], 1, hidden.width);
    kernels_.normalize(hidden[row], weights[row], norm.offset, hidden.width, norm.epsilon, out[row]);
  });
  return out;
}

void Device::add(Rows& hidden, const Rows& update) {
  require(update.count == hidden.count && update.width == hidden.width, "the update does not fit the rows");
  const Turn turn(*this);
  for_rows(hidden.count, [&](Size row, int) { kernels_.add(hidden[row], update[row], 1, hidden.width); });
}

void Device::norm_heads(Rows& qkv, Size column, Size count, const Norm& norm, const Segments& segments) {
  const Size size = norm.weight.size();
  require(size > 0 && column >= 0 && column <= qkv.width && count >= 0 && count <= (qkv.width - column) / size,
          "the heads lie outside the rows");
  const auto weights = norm_weights(norm, segments, qkv.count);
  const Turn turn(*this);
  for_rows(qkv.count, [&](Size row, int) {
    for (float* head = qkv[row] + column; head < qkv[row] + column + count * size; head += size)
      kernels_.normalize(head, weights[row], norm.offset, size, norm.epsilon, head);
  });
}

decltype(Kernels::gate_silu) Device::gate_of(const std::string& activation) const {
  if (activation == "silu") return kernels_.gate_silu;
  if (activation == "gelu_tanh") return kernels_.gate_gelu;
  if (activation == "sigmoid") return kernels_.gate_sigmoid;
  require(activation == "clamped", "no such activation");
  return kernels_.gate_clamped;
}

Rows Device::gate(const Rows& gate_up, const std::string& activation) {
  const auto gate = gate_of(activation);
  require(gate_up.width % 2 == 0, "the gate needs two equal halves");
  const Turn turn(*this);
  Rows out(gate_up.count, gate_up.width / 2);
  for_rows(out.count, [&](Size row, int) { gate(gate_up[row], gate_up[row] + out.width, out.width, out[row]); });
  return out;
}

std::pair<Rows, Rows> Device::split_gates(const Rows& qkv, Size heads, Size size) {
  require(heads > 0 && size > 0 && heads <= qkv.width / 2 / size, "the heads lie outside the rows");
  const Size width = heads * size;
  const Turn turn(*this);
  Rows rest(qkv.count, qkv.width - width), gates(qkv.count, width);
  for_rows(qkv.count, [&](Size row, int) {
    for (Size at = 0; at < width; at += size) {
      std::copy_n(qkv[row] + 2 * at, size, rest[row] + at);
      std::copy_n(qkv[row] + 2 * at + size, size, gates[row] + at);
    }
    std::copy(qkv[row] + 2 * width, qkv[row] + qkv.width, rest[row] + width);
  });
  return {std::move(rest), std::move(gates)};
}

void Device::modulate(Rows& x, const Rows& gates, const std::string& activation) {
  const auto gate = gate_of(activation);
  require(gates.count == x.count && (gates.width == x.width || gates.width == 1), "the gates do not fit the rows");
  const Turn turn(*this);
  for_rows(x.count, [&](Size row, int) {
    if (gates.width == x.width) return gate(gates[row], x[row], x.width, x[row]);
    float factor = 1;
    gate(gates[row], &factor, 1, &factor);
    std::for_each_n(x[row], x.width, [=](float& value) { value *= factor; });
  });
}

Rows Device::select(const Rows& x, const std::vector<Size>& rows) {
  Rows out(rows.size(), x.width);
  for (Size at = 0; at < out.count; at++) {
    require(rows[at] >= 0 && rows[at] < x.count, "no such row");
    std::copy_n(x[rows[at]], x.width, out[at]);
  }
  return out;
}

void Device::scale(Rows& x, float factor, std::optional<Size> columns) {
  const Size count = columns.value_or(x.width);
  require(count >= 0 && count <= x.width, "the columns lie outside the rows");
  const Turn turn(*this);
  for_rows(x.count, [&](Size row, int) { std::for_each_n(x[row], count, [=](float& value) { value *= factor; }); });
}

Rows Device::columns(const Rows& x, const std::vector<std::pair<Size, Size>>& spans) {
  Size width = 0;
  for (const auto& [start, count] : spans) {
    require(start >= 0 && count >= 0 && count <= x.width - start, "the columns lie outside the rows");
    width += count;
  }
  const Turn turn(*this);
  Rows out(x.count, width);
  for_rows(x.count, [&](Size row, int) {
    float* end = out[row];
    for (const auto& [start, count] : spans) end = std::copy_n(x[row] + start, count, end);
  });
  return out;
}

void Device::scale_by(Rows& x, const Norm& factor, const Segments& segments) {
  require(factor.weight.size() == 1, "a factor is one number");
  const auto factors = norm_weights(factor, segments, x.count);
  const Turn turn(*this);
  for_rows(x.count, [&](Size row, int) {
    std::for_each_n(x[row], x.width, [own = *factors[row]](float& value) { value *= own; });
  });
}

void Device::cap(Rows& x, float limit) {
  const Turn turn(*this);
  for_rows(x.count, [&](Size row, int) { kernels_.cap(x[row], limit, x.width); });
}

std::vector<Size> Device::sample(const std::vector<SamplingMetadata>& rows) {
  Size longest = 0;
  for (const SamplingMetadata& row : rows) {
    require(row.count > 0 && row.temperature >= 0 && row.uniform >= 0 && row.uniform < 1, "impossible sampling");
    longest = std::max(longest, row.count);
  }
  const Turn turn(*this, padded(longest));
  std::vector<Size> tokens(rows.size());
  pool_.run(rows.size(),
            [&](Size index, int thread) { tokens[index] = kernels_.sample(rows[index], scratch(thread)); });
  return tokens;
}

std::pair<float, Device::Ranking> Device::score(Vector logits, Size token, Size top) {
  const Size count = logits.size();
  require(token >= 0 && token < count && top >= 0, "no such token");
  const Turn turn(*this, padded(count));
  const float normalizer = kernels_.log_sum_exp(logits.data(), count, scratch(0));
  Ranking best;
  for (Size at = 0; at < count && top > 0; at++) {
    const float logprob = logits[at] - normalizer;
    if (Size(best.size()) == top && !(logprob > best.back().second)) continue;
    best.insert(std::find_if(best.begin(), best.end(), [&](auto other) { return logprob > other.second; }),
                {at, logprob});
    if (Size(best.size()) > top) best.pop_back();
  }
  return {logits[token] - normalizer, best};
}

double Device::burn(Size rounds) {
  const Turn turn(*this);
  std::vector<double> operations(16 * pool_.threads());
  pool_.run(operations.size(), [&](Size index, int) { operations[index] = kernels_.burn(rounds); });
  return std::reduce(operations.begin(), operations.end());
}

double Device::read(Vector values) {
  const Turn turn(*this);
  std::vector<double> sums(16 * pool_.threads());
  const Size part = values.size() / sums.size();
  pool_.run(sums.size(), [&](Size index, int) { sums[index] = kernels_.sum(values.data() + index * part, part); });
  return std::reduce(sums.begin(), sums.end());
}

}  // namespace sublet
