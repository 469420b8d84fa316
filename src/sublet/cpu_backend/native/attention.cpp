#include <cmath>

#include "device.h"

namespace sublet {

AttentionMetadata::AttentionMetadata(Cache cache, Size layers_per_block, Size heads, Size kv_heads, Size head_size,
                                     Size window, Rotation rotation, Size bits)
    : heads(heads),
      kv_heads(kv_heads),
      head_size(head_size),
      window(window),
      pairs(rotation.frequencies.size()),
      cache_(cache),
      is_8_bit_(bits == 8),
      layers_per_block_(layers_per_block),
      width_(pieces(head_size, kPanelRows) * kPanelRows),
      head_stride_(kBlockTokens * (is_8_bit_ ? width_ + 2 : 2 * width_)),
      rotation_(std::move(rotation)) {
  for (const Size size : {layers_per_block, heads, kv_heads, head_size})
    require(size > 0 && size <= 1 << 14 && window >= 0, "attention of an impossible shape");
  require(2 * pairs <= head_size && rotation_.period > 0 && Size(rotation_.long_frequencies.size()) == pairs,
          "the rotation does not fit the heads");
  require(heads % kv_heads == 0, "the heads are not a multiple of the KV heads");
  require(bits == 8 || bits == 16, "KV has 8 or 16 bits");
  require(layers_per_block * kv_heads * head_stride_ <= cache.block_stride, "the cache's blocks are too small");
}

void AttentionMetadata::append(Size start, Size rows, std::vector<Blocks> tables, bool is_long) {
  require(!tables.empty(), "a sequence needs a block table");
  for (const Blocks& blocks : tables) {
    const Size room = blocks.size() * kBlockTokens;
    require(start >= 0 && rows > 0 && rows <= room && start <= room - rows,
            "positions lie outside the sequence's blocks");
    for (Size at = first_seen(start) / kBlockTokens; at < pieces(start + rows, kBlockTokens); at++)
      require(cache_.holds(blocks[at]), "a block lies outside the cache");
  }
  const Size first_row = owners.size();
  owners.resize(first_row + rows, sequences.size());
  sequences.push_back({{first_row, rows, start}, std::move(tables)});
  longest = std::max(longest, start + rows);
  const std::vector<float>& frequencies = is_long ? rotation_.long_frequencies : rotation_.frequencies;
  const float gain = rotation_.gain;
  for (Size position = start; position < start + rows; position++) {
    for (const float frequency : frequencies) rotations_.push_back(gain * std::cos(position * frequency));
    for (const float frequency : frequencies) rotations_.push_back(gain * std::sin(position * frequency));
  }
}

float AttentionMetadata::query_factor(Size position) const {
  return rotation_.growth ? 1 + rotation_.growth * std::log1p(float(position / rotation_.period)) : 1;
}

bool AttentionMetadata::has(Size layer) const {
  const auto has_table = [&](const Sequence& one) { return layer / layers_per_block_ < Size(one.tables.size()); };
  return layer >= 0 && std::all_of(sequences.begin(), sequences.end(), has_table);
}

KvHead AttentionMetadata::head(const Sequence& sequence, Size layer, Size kv_head) const {
  uint16_t* const first = cache_.first + (layer % layers_per_block_ * kv_heads + kv_head) * head_stride_;
  return {first, cache_.block_stride, sequence.tables[layer / layers_per_block_].data(), head_size, width_, is_8_bit_};
}

Rows Device::attend(Rows& qkv, Size layer, const AttentionMetadata& metadata, const Norm* sinks,
                    const Segments* segments) {
  const Size size = metadata.head_size, heads = metadata.heads, kv_heads = metadata.kv_heads, group = heads / kv_heads;
  const Size stored = qkv.width == heads * size ? 0 : kv_heads;
  require(qkv.count == Size(metadata.owners.size()) && qkv.width == (heads + 2 * stored) * size,
          "qkv does not match the metadata");
  require(metadata.has(layer), "no such layer");
  require(!sinks || (segments && Size(sinks->weight.size()) == heads), "the sinks do not fit the heads");
  const auto row_sinks = sinks ? norm_weights(*sinks, *segments, qkv.count) : std::vector<const float*>();
  const Turn turn(*this, kTileQueries * (padded(size + kPanelRows) + padded(metadata.longest)));

  for_rows(qkv.count, [&](Size row, int) {
    const AttentionMetadata::Sequence& sequence = metadata.sequences[metadata.owners[row]];
    for (Size head = 0; head < heads + stored; head++)
      kernels_.rotate(qkv[row] + head * size, metadata.cosines(row), metadata.sines(row), metadata.pairs);
    const Size position = sequence.start + row - sequence.first_row;
    if (const float factor = metadata.query_factor(position); factor != 1)
      std::for_each_n(qkv[row], heads * size, [=](float& value) { value *= factor; });
    for (Size head = 0; head < stored; head++) {
      const float* key = qkv[row] + (heads + head) * size;
      kernels_.store(metadata.head(sequence, layer, head), position, key, key + kv_heads * size);
    }
  });

  // A sequence's queries for one KV head are numbered by row, then by head within the group.
  struct Task {
    const AttentionMetadata::Sequence* sequence;
    Size kv_head, first;
  };
  std::vector<Task> tasks;
  for (const AttentionMetadata::Sequence& sequence : metadata.sequences)
    for (Size head = 0; head < kv_heads; head++)
      for (Size first = 0; first < sequence.rows * group; first += kTileQueries)
        tasks.push_back({&sequence, head, first});

  Rows out(qkv.count, heads * size);
  pool_.run(tasks.size(), [&](Size index, int thread) {
    const auto& [sequence, kv_head, first] = tasks[index];
    const Size count = std::min(kTileQueries, sequence->rows * group - first);
    Query queries[kTileQueries];
    for (Size at = 0; at < count; at++) {
      const Size offset = (first + at) / group, row = sequence->first_row + offset, position = sequence->start + offset;
      const Size head = kv_head * group + (first + at) % group, column = head * size;
      const float* const sink = sinks ? row_sinks[row] + head : nullptr;
      queries[at] = {qkv[row] + column, out[row] + column, metadata.first_seen(position), position, sink};
    }
    kernels_.attend(metadata.head(*sequence, layer, kv_head), queries, count, scratch(thread));
  });
  return out;
}

}  // namespace sublet
