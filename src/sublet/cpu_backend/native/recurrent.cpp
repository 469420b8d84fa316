// Mixers with a state for each sequence. They never write the state that they start from.
#include <cmath>
#include <map>

#include "device.h"

namespace sublet {
namespace {

constexpr float kLengthEpsilon = 1e-6f;
constexpr float kLeastLogDecay = -40;  // below it a state is forgotten, which spares slow subnormal numbers
constexpr Size kChunkTokens = 64;      // whose queries and keys stay in the second cache

// Each row's filter, as a row for each tap and then the bias. Segments with no patch share one.
class RowFilters {
 public:
  RowFilters(const Filter& filter, const Segments& segments, Size width, Size taps) {
    for (const Segment& segment : segments.list) {
      const Patch* patch = segment.patch(filter.number);
      const auto [found, is_new] = filters_.try_emplace(patch, taps + 1, width);
      rows_.insert(rows_.end(), segment.count, &found->second);
      if (!is_new) continue;
      const Rows& own = found->second;
      const Vector saved = patch && !patch->scale.empty() ? patch->scale : filter.weight;
      require(saved.size() == filter.weight.size(), "a patch does not fit its filter");
      for (Size tap = 0; tap < taps; tap++)
        for (Size column = 0; column < width; column++) own[tap][column] = saved[column * taps + tap];
      std::fill_n(own[taps], width, 0.f);
      for (const Vector bias : {filter.bias, patch ? patch->bias : Vector()}) {
        require(bias.empty() || Size(bias.size()) == width, "a bias does not fit its filter");
        for (size_t column = 0; column < bias.size(); column++) own[taps][column] += bias[column];
      }
    }
  }

  const Rows& operator[](Size row) const { return *rows_[row]; }

 private:
  std::map<const Patch*, Rows> filters_;
  std::vector<const Rows*> rows_;
};

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

StateMetadata::StateMetadata(Cache cache, Size rows_per_block, Size width)
    : width(width), cache_(cache), rows_per_block_(rows_per_block) {
  for (const Size size : {rows_per_block, width})
    require(size > 0 && size <= kMostDimension, "a state of an impossible shape");
  require(2 * rows_per_block * width <= cache.block_stride && cache.block_stride % 2 == 0,
          "the cache's blocks are too small");
}

void StateMetadata::append(Size start, Size rows, const std::vector<std::pair<Size, Blocks>>& states) {
  require(start >= 0 && start <= INT32_MAX && rows > 0 && rows <= kMostDimension, "impossible positions");
  Sequence sequence{{Size(owners.size()), rows, start}};
  for (const auto& [position, blocks] : states) {
    require(position >= start && position <= start + rows, "a state lies outside the step");
    for (const int32_t block : blocks) require(cache_.holds(block), "a block lies outside the cache");
    if (position == start) sequence.before = blocks;
    else sequence.snapshots.push_back({position, blocks});
  }
  require(start == 0 || !sequence.before.empty(), "a sequence has no state to start from");
  owners.resize(owners.size() + rows, sequences.size());
  sequences.push_back(std::move(sequence));
}

float* StateMetadata::row(const Blocks& state, Size index) const {
  require(index >= 0 && index / rows_per_block_ < Size(state.size()), "a state has too few blocks");
  uint16_t* const block = cache_.first + state[index / rows_per_block_] * cache_.block_stride;
  return reinterpret_cast<float*>(block) + index % rows_per_block_ * width;
}

Rows Device::convolve(Rows& gated, const Filter& filter, Size layer, const StateMetadata& metadata,
                      const Segments& segments) {
  const Size width = metadata.width, taps = filter.weight.size() / width, kept = taps - 1;
  require(taps > 1 && taps * width == Size(filter.weight.size()) && layer >= 0 && layer <= kMostDimension,
          "the filter does not fit the state");
  require(gated.count == Size(metadata.owners.size()) && gated.count == segments.rows && gated.width == 3 * width,
          "the rows do not fit the state and the segments");

  const RowFilters filters(filter, segments, width, taps);

  // For each sequence in turn, the inputs that its state kept and then those of its own rows.
  const std::vector<float> zeros(width);
  std::vector<const float*> inputs;
  for (const StateMetadata::Sequence& sequence : metadata.sequences) {
    for (Size at = 0; at < kept; at++)
      inputs.push_back(sequence.start ? metadata.row(sequence.before, layer * kept + at) : zeros.data());
    for (Size at = 0; at < sequence.rows; at++) inputs.push_back(gated[sequence.first_row + at]);
  }
  const auto oldest_input = [&](Size row, Size sequence) { return inputs.data() + row + sequence * kept; };

  const Turn turn(*this);
  Rows out(gated.count, width);
  for_rows(out.count, [&](Size row, int) { kernels_.modulate(gated[row], gated[row] + 2 * width, width); });
  for_rows(out.count, [&](Size row, int) {
    const Rows& own = filters[row];
    kernels_.convolve(oldest_input(row, metadata.owners[row]), own[0], own.stride, taps, width, out[row]);
    kernels_.modulate(out[row], gated[row] + width, width);
  });
  for (size_t number = 0; number < metadata.sequences.size(); number++) {
    const StateMetadata::Sequence& sequence = metadata.sequences[number];
    for (const auto& [position, blocks] : sequence.snapshots) {
      const float* const* last = oldest_input(sequence.first_row + position - sequence.start, number);
      for (Size at = 0; at < kept; at++) std::copy_n(last[at], width, metadata.row(blocks, layer * kept + at));
    }
  }
  return out;
}

Rows Device::delta_rule(const Rows& x, const Filter& filter, const Norm& rate, const Norm& step, Size key_heads,
                        Size layer, const StateMetadata& metadata, const Segments& segments) {
  const Size heads = rate.weight.size(), value_size = metadata.width, channels = x.width - 2 * heads;
  const Size keys_width = (channels - heads * value_size) / 2;
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && Size(step.weight.size()) == heads && keys_width > 0 &&
              keys_width % key_heads == 0 && 2 * keys_width + heads * value_size == channels,
          "the heads do not fit the rows");
  const Size key_size = keys_width / key_heads, taps = filter.weight.size() / channels, kept = taps - 1;
  require(taps > 1 && taps * channels == Size(filter.weight.size()), "the filter does not fit the rows");
  require(x.count == Size(metadata.owners.size()), "the rows do not fit the state");
  const auto rates = norm_weights(rate, segments, x.count), steps = norm_weights(step, segments, x.count);
  const RowFilters filters(filter, segments, channels, taps);

  // A layer's part of a state is each head's matrix, then the kept inputs in whole rows.
  const Size input_rows = pieces(channels, value_size), layer_rows = heads * key_size + kept * input_rows;
  require(layer >= 0 && layer <= kMostDimension && layer_rows <= kMostDimension, "no such layer");
  const auto for_pieces = [&](const Blocks& state, Size input, auto copy) {
    const Size first = layer * layer_rows + heads * key_size + input * input_rows;
    for (Size at = 0; at < channels; at += value_size)
      copy(metadata.row(state, first + at / value_size), at, std::min(value_size, channels - at));
  };

  // The kept inputs lie last, so copying them also shows that each state has all its blocks.
  Rows earlier(metadata.sequences.size() * kept, channels);
  std::vector<const float*> inputs;
  for (size_t number = 0; number < metadata.sequences.size(); number++) {
    const StateMetadata::Sequence& sequence = metadata.sequences[number];
    const Size oldest = inputs.size();
    for (Size input = 0; input < kept; input++) {
      float* const own = earlier[number * kept + input];
      const auto read = [=](const float* piece, Size at, Size count) { std::copy_n(piece, count, own + at); };
      if (sequence.start) for_pieces(sequence.before, input, read);
      else std::fill_n(own, channels, 0.f);
      inputs.push_back(own);
    }
    for (Size at = 0; at < sequence.rows; at++) inputs.push_back(x[sequence.first_row + at]);
    for (const auto& [position, blocks] : sequence.snapshots)
      for (Size input = 0; input < kept; input++) {
        const float* const own = inputs[oldest + position - sequence.start + input];
        for_pieces(blocks, input, [=](float* piece, Size at, Size count) { std::copy_n(own + at, count, piece); });
      }
  }

  // The extra line keeps the matrix's rows out of each other's cache sets.
  const Size stride = pieces(value_size, kDeltaColumns) * kDeltaColumns + 16;
  const Turn turn(*this, key_size * stride);
  const std::vector<float> ones(channels, 1), zeros(key_size);
  Rows mixed(x.count, channels), out(x.count, heads * value_size);
  for_rows(x.count, [&](Size row, int) {
    const Rows& own = filters[row];
    kernels_.convolve(&inputs[row + metadata.owners[row] * kept], own[0], own.stride, taps, channels, mixed[row]);
    kernels_.gate_silu(mixed[row], ones.data(), channels, mixed[row]);
    for (Size at = 0; at < 2 * keys_width; at += key_size) {
      const float factor = at < keys_width ? 1.f / key_size : 1 / std::sqrt(float(key_size));
      kernels_.normalize(mixed[row] + at, zeros.data(), factor, key_size, kLengthEpsilon / key_size, mixed[row] + at);
    }
  });

  pool_.run(metadata.sequences.size() * heads, [&](Size task, int thread) {
    const StateMetadata::Sequence& sequence = metadata.sequences[task / heads];
    const Size head = task % heads, first = layer * layer_rows + head * key_size;
    const DeltaState state{scratch(thread), stride, key_size, value_size};
    for (Size at = 0; at < key_size; at++) {
      float* end = state.first + at * stride;
      if (sequence.start) end = std::copy_n(metadata.row(sequence.before, first + at), value_size, end);
      std::fill(end, state.first + (at + 1) * stride, 0.f);
    }
    const auto token = [&](Size row) {
      const float* const query = mixed[row] + head / (heads / key_heads) * key_size;
      const float b = x[row][channels + head], a = x[row][channels + heads + head];
      const float log_decay = -std::exp(rates[row][head]) * softplus(a + steps[row][head]);
      return DeltaToken{query,
                        query + keys_width,
                        mixed[row] + 2 * keys_width + head * value_size,
                        out[row] + head * value_size,
                        log_decay < kLeastLogDecay ? 0 : std::exp(log_decay),
                        1 / (1 + std::exp(-b))};
    };
    for (Size done = 0; done < sequence.rows;) {
      Size end = std::min(sequence.rows, done + kChunkTokens);
      for (const auto& [position, blocks] : sequence.snapshots)
        if (position > sequence.start + done) end = std::min(end, position - sequence.start);
      DeltaToken chunk[kChunkTokens];
      for (Size at = done; at < end; at++) chunk[at - done] = token(sequence.first_row + at);
      kernels_.delta_rule(state, chunk, end - done);
      done = end;
      for (const auto& [position, blocks] : sequence.snapshots)
        for (Size at = 0; at < key_size && position == sequence.start + done; at++)
          std::copy_n(state.first + at * stride, value_size, metadata.row(blocks, first + at));
    }
  });
  return out;
}

}  // namespace sublet
