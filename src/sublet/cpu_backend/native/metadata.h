// Where the rows of one pass stand in their sequences, and where those keep their KV and states.
// engine/cache.py describes how layers share blocks.
#pragma once

#include "tensors.h"

namespace sublet {

using Blocks = std::vector<int32_t>;

struct Cache {
  uint16_t* first;
  Size blocks, block_stride;

  bool holds(int32_t block) const { return block >= 0 && block < blocks; }
};

struct Span {
  Size first_row, rows, start;
};

// As in models/rope.py.
struct Rotation {
  std::vector<float> frequencies;
  float gain, growth;
  Size period;
  std::vector<float> long_frequencies;
};

// For layers that attend alike. A block is [layer][KV head], with unused room after its last head.
class AttentionMetadata {
 public:
  struct Sequence : Span {
    std::vector<Blocks> tables;
  };

  AttentionMetadata(Cache, Size layers_per_block, Size heads, Size kv_heads, Size head_size, Size window, Rotation,
                    Size bits);

  // The next rows are positions `start` on of a sequence that has these block tables.
  void append(Size start, Size rows, std::vector<Blocks> tables, bool is_long);

  bool has(Size layer) const;
  KvHead head(const Sequence& sequence, Size layer, Size kv_head) const;
  Size first_seen(Size position) const { return window ? std::max<Size>(0, position - window + 1) : 0; }
  const float* cosines(Size row) const { return rotations_.data() + row * 2 * pairs; }
  const float* sines(Size row) const { return cosines(row) + pairs; }
  float query_factor(Size position) const;

  const Size heads, kv_heads, head_size, window, pairs;
  std::vector<Sequence> sequences;
  std::vector<Size> owners;  // each row's sequence
  Size longest = 0;

 private:
  const Cache cache_;
  const bool is_8_bit_;
  const Size layers_per_block_, width_, head_stride_;
  const Rotation rotation_;
  std::vector<float> rotations_;
};

// For recurrent layers that are alike. A state is rows of `width` floats, packed into its blocks.
class StateMetadata {
 public:
  struct Snapshot {
    Size position;  // the number of tokens that the state has seen
    Blocks blocks;
  };
  struct Sequence : Span {
    Blocks before;  // the state at `start`, which is only read; empty at the first position
    std::vector<Snapshot> snapshots;
  };

  StateMetadata(Cache, Size rows_per_block, Size width);

  // Of `states`, the one at `start` is read and the later ones are written.
  void append(Size start, Size rows, const std::vector<std::pair<Size, Blocks>>& states);

  // Row `index` of a state, counting the rows of all layers.
  float* row(const Blocks& state, Size index) const;

  const Size width;
  std::vector<Sequence> sequences;
  std::vector<Size> owners;  // each row's sequence

 private:
  const Cache cache_;
  const Size rows_per_block_;
};

}  // namespace sublet
