#include "tensors.h"

#include <mutex>
#include <unordered_map>

namespace sublet {
namespace {

struct Layout {
  const char* name;
  Format format;
  Size step_columns, step_lines;
  bool is_ordered = false;
};

constexpr Layout kLayouts[] = {
    {"f32", Format::f32, 1, 1},
    {"bf16", Format::bf16, 2, 1},
    {"f16", Format::f16, 2, 1},
    {"int8", Format::int8, kGroupColumns, 1 + kGroupColumns / 4},
    {"fp8", Format::fp8, 64, 17},
    {"int4", Format::int4, 64, 9},
    {"int4g32", Format::int4g32, 32, 5},
    {"fp4", Format::fp4, 32, 5},
    {"ordered4", Format::int4, 64, 9, true},
    {"ordered4g32", Format::int4g32, 32, 5, true},
    {"dense1", Format::dense1, kCodedColumns, 1},
    {"dense2", Format::dense2, kCodedColumns, 2},
    {"dense3", Format::dense3, kCodedColumns, 3},
    {"dense4", Format::dense4, kCodedColumns, 4},
    {"sparse2", Format::sparse2, kCodedColumns, 2},
    {"sparse4", Format::sparse4, kCodedColumns, 3},
};

}  // namespace

Matrix checked_matrix(const std::string& format, Size rows, Size columns, std::span<const uint8_t> bytes) {
  const Layout* layout =
      std::find_if(std::begin(kLayouts), std::end(kLayouts), [&](auto& one) { return one.name == format; });
  require(layout != std::end(kLayouts), "no such matrix format");
  require(rows > 0 && rows <= kMostDimension && columns > 0 && columns <= kMostDimension,
          "a matrix of an impossible shape");
  const Size steps = pieces(columns, layout->step_columns), panel_bytes = steps * layout->step_lines * kLineBytes;
  const bool is_delta = layout->format >= Format::dense1;
  const Size panels = pieces(rows, kPanelRows), header_bytes = is_delta ? (1 + panels) * kLineBytes : 0;
  const Size end = header_bytes + panels * panel_bytes, order_bytes = layout->is_ordered * columns * sizeof(uint32_t);
  require(Size(bytes.size()) == end + order_bytes, "a matrix's bytes do not match its shape");
  require(reinterpret_cast<uintptr_t>(bytes.data()) % sizeof(float) == 0, "a matrix's bytes are misaligned");
  const float* const levels = is_delta ? reinterpret_cast<const float*>(bytes.data()) : nullptr;
  const float* const row_scales = is_delta ? levels + kPanelRows : nullptr;
  const uint32_t* const order = layout->is_ordered ? reinterpret_cast<const uint32_t*>(bytes.data() + end) : nullptr;
  require(!order || *std::max_element(order, order + columns) < columns, "a matrix's order is out of bounds");
  return {layout->format, rows, columns, steps, panel_bytes, bytes.data() + header_bytes, levels, row_scales, order};
}

size_t number_of(const std::string& name) {
  static std::mutex mutex;
  static std::unordered_map<std::string, size_t> numbers;
  const std::lock_guard lock(mutex);
  return numbers.try_emplace(name, numbers.size()).first->second;
}

Patch::Patch(std::vector<Term> unordered, Vector scale, Vector bias)
    : terms(std::move(unordered)), scale(scale), bias(bias) {
  const auto order = [](const Term& term) { return std::pair(term.down.has_value(), term.start); };
  std::sort(terms.begin(), terms.end(), [&](const Term& a, const Term& b) { return order(a) < order(b); });
  const Term* previous = nullptr;
  for (const Term& term : terms) {
    const Size columns = term.down ? term.down->columns : term.matrix.columns;
    require(term.start >= 0 && term.start <= kMostDimension, "a term starts outside its layer");
    require(!term.matrix.order && !(term.down && term.down->order), "a term cannot be ordered");
    require(!term.down || (term.down->rows == term.matrix.columns && !term.replaces),
            "a low-rank term's halves do not match");
    require(!previous || columns == inputs, "a patch's terms read different inputs");
    // Terms of one sort run at the same time.
    require(!previous || previous->down.has_value() != term.down.has_value() || previous->end() <= term.start,
            "terms overlap");
    outputs = std::max(outputs, term.end()), inputs = columns, previous = &term;
  }
}

}  // namespace sublet
