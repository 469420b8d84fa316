// A linear layer's product for a whole batch: the model's matrix once, then each segment's patch.
#include <deque>
#include <utility>

#include "device.h"

namespace sublet {
namespace {

// From this many rows on, a product is bound by arithmetic rather than by reading its weights.
constexpr Size kBusyRows = 9;
// A long segment's first halves are too narrow to share out by outputs, so they go in pieces of rows.
constexpr Size kPieceRows = 32;

// Each segment's patch. The weights have pushed them out of the cache since the last pass, so they
// are fetched side by side before any is read.
Patches checked_patches(const Linear& layer, const Segments& segments) {
  Patches patches;
  patches.reserve(segments.list.size());
  for (const Segment& segment : segments.list) patches.push_back(segment.patch(layer.number));
  const auto fetch = [](const void* from, size_t bytes) {
    for (size_t at = 0; at < bytes + kLineBytes; at += kLineBytes)
      __builtin_prefetch(static_cast<const char*>(from) + at);
  };
  for (const Patch* patch : patches)
    if (patch) fetch(patch, sizeof(Patch));
  for (const Patch* patch : patches)
    if (patch && !patch->terms.empty()) fetch(patch->terms.data(), patch->terms.size() * sizeof(Term));
  for (const Patch* patch : patches)
    require(!patch || patch->terms.empty() || patch->inputs == layer.matrix.columns,
            "a patch does not fit its layer");
  return patches;
}

// Scratch for decoding the widest matrix involved.
Size scratch_floats(const Linear& layer, const Patches& patches) {
  Size columns = layer.matrix.columns;
  for (const Patch* patch : patches)
    if (patch)
      for (const Term& term : patch->terms) columns = std::max(columns, term.matrix.columns);
  return kUnitRows * padded(columns);
}

Bytes bytes_of(const Matrix& matrix) {
  return {matrix.panels, matrix.panels + pieces(matrix.rows, kPanelRows) * matrix.panel_bytes};
}

Product last_product(const Term& term, const Segment& segment, const float* in, Size stride, Rows& out) {
  float* const to = out[segment.first] + term.start;
  return {&term.matrix, in, stride, segment.count, to, out.stride, term.factor, !term.replaces};
}

Rows in_order(const Rows& x, const uint32_t* order) {
  Rows out(x.count, x.width);
  for (Size row = 0; row < x.count; row++)
    for (Size column = 0; column < x.width; column++) out[row][column] = x[row][order[column]];
  return out;
}

// All of a short segment's low-rank terms, on this thread.
void add_low_rank(const Kernels& kernels, const Patch& patch, const Segment& segment, const Rows& x, Rows& out,
                  float* scratch, float* middle) {
  for (Size row = segment.first; row < segment.first + segment.count; row++)
    for (Size at = 0; at < out.width; at += kPanelRows) __builtin_prefetch(out[row] + at, 1);
  for (const Term& term : patch.terms) {
    if (!term.down) continue;
    const Size stride = padded(term.down->rows);
    std::fill_n(middle, segment.count * stride, 0.f);
    for (const Product& half : {Product{&*term.down, x[segment.first], x.stride, segment.count, middle, stride},
                                last_product(term, segment, middle, stride, out)})
      kernels.multiply({&half, 0, pieces(half.matrix->rows, kUnitRows)}, scratch);
  }
}

// Whether the patch is a dense delta of every row, which can be added to the matrix as that is read.
bool can_merge(const Patch& patch, const Matrix& matrix) {
  Size end = 0;
  for (const Term& term : patch.terms) {
    const bool is_dense = term.matrix.format >= Format::dense1 && term.matrix.format <= Format::dense4;
    if (!is_dense || term.down || term.replaces || term.start != end || end % kPanelRows) return false;
    end = term.end();
  }
  return end == matrix.rows && matrix.format == Format::bf16 && matrix.columns % kCodedColumns == 0;
}

// A layer's products in rounds, so that no two that run together write the same outputs.
struct Rounds {
  std::vector<Product> first, merged, second, third;
  std::deque<Rows> middles;
  std::deque<Matrix> bands;  // of the model's matrix, one under each merged term
  // In a crowd of short segments, reading the LoRAs would cost as much as the model's product. So
  // they are fetched during its arithmetic, and each is then one task, after the rounds.
  std::vector<std::pair<const Patch*, Segment>> crowd;
  std::vector<Bytes> wanted;

  void add(const Patch& patch, const Segment& segment, const Rows& x, Rows& out, bool is_crowded) {
    const bool joins_crowd = is_crowded && segment.count < kBusyRows;
    if (joins_crowd) crowd.emplace_back(&patch, segment);
    for (const Term& term : patch.terms) {
      if (!term.down) second.push_back(last_product(term, segment, x[segment.first], x.stride, out));
      else if (joins_crowd) want(term.matrix), want(*term.down);
      else add_halves(term, segment, x, out);
    }
  }

  void merge(const Matrix& matrix, const Patch& patch, const Segment& segment, const Rows& x, Rows& out) {
    for (const Term& term : patch.terms) {
      Matrix& band = bands.emplace_back(matrix);
      band.rows = term.matrix.rows, band.panels += term.start / kPanelRows * matrix.panel_bytes;
      Product& product = merged.emplace_back(
          Product{&band, x[segment.first], x.stride, segment.count, out[segment.first] + term.start, out.stride});
      product.delta = &term.matrix, product.delta_factor = term.factor;
    }
  }

  void add_halves(const Term& term, const Segment& segment, const Rows& x, Rows& out) {
    const Rows& middle = middles.emplace_back(segment.count, term.down->rows);
    std::vector<Product>& round = segment.count > kPieceRows ? second : first;
    for (Size row = 0; row < segment.count; row += kPieceRows) {
      const Size count = std::min(kPieceRows, segment.count - row);
      round.push_back({&*term.down, x[segment.first + row], x.stride, count, middle[row], middle.stride});
    }
    third.push_back(last_product(term, segment, middle[0], middle.stride, out));
  }

  void want(const Matrix& matrix) {
    const Bytes bytes = bytes_of(matrix);
    if (!wanted.empty() && wanted.back().end == bytes.begin) wanted.back().end = bytes.end;
    else wanted.push_back(bytes);
  }
};

}  // namespace

Rows Device::linear(const Rows& x, const Linear& layer, const Segments& segments) {
  const Matrix& matrix = layer.matrix;
  require(x.width == matrix.columns && x.count == segments.rows, "the rows do not fit the layer and the segments");
  const Patches patches = checked_patches(layer, segments);
  Size width = matrix.rows;
  for (const Patch* patch : patches)
    if (patch) width = std::max(width, patch->outputs);
  if (x.count == 0) return Rows(0, width);
  require(x.stride > x.width, "borrowed rows cannot be multiplied");
  const std::optional<Rows> shuffled = matrix.order ? std::optional(in_order(x, matrix.order)) : std::nullopt;
  const Rows& own = shuffled ? *shuffled : x;
  const bool delegates = layer.delegate && x.count >= layer.delegate->least_rows;
  Rows out = delegates ? delegate(own, layer, width) : Rows(x.count, width);
  for (Size row = 0; row < out.count; row++) std::fill(out[row] + matrix.rows, out[row] + width, 0.f);
  const Size decoding = scratch_floats(layer, patches);
  const Turn turn(*this, decoding + decoding / kUnitRows * kBusyRows);

  std::unique_ptr<uint8_t[]> quantized;
  if (const Size row_bytes = kernels_.quantized_bytes(matrix); !delegates && layer.rounds && row_bytes) {
    quantized.reset(new uint8_t[x.count * row_bytes]);
    for_rows(x.count, [&](Size row, int) { kernels_.quantize(matrix, own[row], &quantized[row * row_bytes]); });
  }

  std::unique_ptr<uint16_t[]> rounded;
  if (!delegates && layer.rounds && matrix.format == Format::bf16 && kernels_.round) {
    rounded.reset(new uint16_t[x.count * x.stride]);
    for_rows(x.count, [&](Size row, int) { kernels_.round(x[row], x.width, &rounded[row * x.stride]); });
  }

  Rounds rounds;
  const bool is_crowded = x.count >= kBusyRows && Size(patches.size()) >= 2 * pool_.threads();
  // The model's own product spans the rows that need it. Merged rows between them are written again.
  Size first = x.count, end = 0;
  for (size_t at = 0; at < patches.size(); at++) {
    const Segment& segment = segments.list[at];
    if (patches[at] && !layer.delegate && !rounded && can_merge(*patches[at], matrix)) {
      rounds.merge(matrix, *patches[at], segment, x, out);
      continue;
    }
    first = std::min(first, segment.first), end = segment.first + segment.count;
    if (patches[at]) rounds.add(*patches[at], segment, x, out, is_crowded);
  }
  if (!delegates && first < end)
    rounds.first.insert(rounds.first.begin(), {&matrix, own[first], own.stride, end - first, out[first], out.stride, 1,
                                               false, quantized.get(), rounded.get()});
  multiply(rounds.first, rounds.wanted);
  multiply_in_step(rounds.merged);
  expect_successor(layer);
  multiply(rounds.second);
  multiply(rounds.third);
  pool_.run(rounds.crowd.size(), [&](Size task, int thread) {
    const auto [patch, segment] = rounds.crowd[task];
    add_low_rank(kernels_, *patch, segment, x, out, scratch(thread), scratch(thread) + decoding);
  });
  scale_and_shift(out, layer, segments, patches);
  return out;
}

// Memory would be idle between two products, while the pass does its small work.
void Device::expect_successor(const Linear& layer) {
  if (successors_.size() <= layer.number) successors_.resize(layer.number + 1);
  successors_[std::exchange(last_number_, layer.number)] = bytes_of(layer.matrix);
  pool_.expect(successors_[layer.number]);
}

void Device::scale_and_shift(Rows& out, const Linear& layer, const Segments& segments, const Patches& patches) {
  for (size_t at = 0; at < patches.size(); at++) {
    const Vector scale = patches[at] ? patches[at]->scale : Vector(), bias = patches[at] ? patches[at]->bias : Vector();
    require(Size(std::max({scale.size(), bias.size(), layer.bias.size()})) <= out.width,
            "a scale or bias is wider than its layer");
    if (scale.empty() && bias.empty() && layer.bias.empty()) continue;
    for_rows(segments.list[at].count, [&](Size offset, int) {
      float* const row = out[segments.list[at].first + offset];
      for (size_t column = 0; column < scale.size(); column++) row[column] *= scale[column];
      kernels_.add(row, layer.bias.data(), 1, layer.bias.size());
      kernels_.add(row, bias.data(), 1, bias.size());
    });
  }
}

Rows Device::embed(const std::vector<Size>& tokens, const Linear& layer, const Segments& segments) {
  require(Size(tokens.size()) == segments.rows, "the segments do not cover the tokens");
  require(!layer.matrix.order, "a table cannot be ordered");
  Patches patches;  // for each row
  auto segment = segments.list.begin();
  for (const Patch* patch : checked_patches(layer, segments)) patches.insert(patches.end(), segment++->count, patch);
  for (size_t row = 0; row < tokens.size(); row++)
    require(tokens[row] >= 0 && tokens[row] < std::max(layer.matrix.rows, patches[row] ? patches[row]->outputs : 0),
            "a token lies outside the vocabulary");
  const Size decoding = scratch_floats(layer, patches);
  const Turn turn(*this, decoding + decoding / kUnitRows);
  Rows out(tokens.size(), layer.matrix.columns);

  for_rows(out.count, [&](Size row, int thread) {
    const Size token = tokens[row];
    const auto add_row = [&](const Matrix& matrix, Size index, float factor, float* to) {
      kernels_.add_row(matrix, index, factor, to, scratch(thread));
    };
    std::fill_n(out[row], out.width, 0.f);
    if (token < layer.matrix.rows) add_row(layer.matrix, token, 1, out[row]);
    if (!patches[row]) return;
    for (const Term& term : patches[row]->terms) {
      if (token < term.start || token >= term.end()) continue;
      if (term.replaces) std::fill_n(out[row], out.width, 0.f);
      float* const mixture = term.down ? scratch(thread) + decoding : out[row];
      if (term.down) std::fill_n(mixture, term.down->rows, 0.f);
      add_row(term.matrix, token - term.start, term.factor, mixture);
      if (term.down)
        for (Size rank = 0; rank < term.down->rows; rank++) add_row(*term.down, rank, mixture[rank], out[row]);
    }
    if (const Vector scale = patches[row]->scale; token < Size(scale.size()))
      for (Size column = 0; column < out.width; column++) out[row][column] *= scale[token];
  });
  return out;
}

}  // namespace sublet
