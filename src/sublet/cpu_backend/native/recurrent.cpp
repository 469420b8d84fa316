// Mixers with a state for each sequence. They never write the state that they start from.
#include <map>

#include "device.h"

namespace sublet {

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

  // Each row's filter, as a row for each tap and then the bias. Segments with no patch share one.
  std::map<const Patch*, Rows> filters;
  std::vector<const Rows*> weights;
  for (const Segment& segment : segments.list) {
    const Patch* patch = segment.patch(filter.number);
    const auto [found, is_new] = filters.try_emplace(patch, taps + 1, width);
    weights.insert(weights.end(), segment.count, &found->second);
    if (!is_new) continue;
    const Rows& own = found->second;
    const Vector saved = patch && !patch->scale.empty() ? patch->scale : filter.weight;
    require(saved.size() == filter.weight.size(), "a patch does not fit its filter");
    for (Size tap = 0; tap < taps; tap++)
      for (Size column = 0; column < width; column++) own[tap][column] = saved[column * taps + tap];
    std::fill_n(own[taps], width, 0.f);
    for (const Vector bias : {filter.bias, patch ? patch->bias : Vector()}) {
      require(bias.empty() || Size(bias.size()) == width, "a bias does not fit its filter");
      kernels_.add(own[taps], bias.data(), 1, bias.size());
    }
  }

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
    const Rows& own = *weights[row];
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

}  // namespace sublet
