// Activations and weights as the device sees them. Weights only point into memory that Python keeps.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

namespace sublet {

constexpr Size kMostDimension = Size(1) << 24;  // so that no product of two or three can overflow

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr Size pieces(Size length, Size piece) { return (length + piece - 1) / piece; }

inline float* on_line_boundary(float* from) {
  return from + (-reinterpret_cast<uintptr_t>(from) % kLineBytes) / sizeof(float);
}

// Rows of floats on line boundaries. Zeros follow each row, so a kernel may read a whole last step.
class Rows {
 public:
  Rows(Size count, Size width) : count(count), width(width) {
    require(count >= 0 && count <= kMostDimension && width > 0 && width <= kMostDimension,
            "rows of an impossible shape");
    const Size whole_steps = pieces(width, kGroupColumns) * kGroupColumns;
    stride = whole_steps + 16;  // the extra line keeps the rows of a tile out of each other's cache sets
    memory_.reset(new float[count * stride + 16]);
    first_ = on_line_boundary(memory_.get());
    for (Size row = 0; row < count; row++) std::fill((*this)[row] + width, (*this)[row] + whole_steps, 0.f);
  }

  // Borrowed rows have no zeros after them, so they cannot be a product's input.
  Rows(Size count, Size width, float* dense) : count(count), width(width), stride(width), first_(dense) {}

  float* operator[](Size row) const { return first_ + row * stride; }

  Size count, width, stride;

 private:
  std::unique_ptr<float[]> memory_;
  float* first_;
};

using Vector = std::span<const float>;

Matrix checked_matrix(const std::string& format, Size rows, Size columns, std::span<const uint8_t> bytes);

// Another library that computes a linear layer's product. It reads dense rows that are staged for it.
struct Delegate {
  uint8_t* staging;
  Size rows, columns;                              // that the staging area holds
  Size least_rows;                                 // for fewer, our own kernels are quicker
  bool rounds;                                     // they are bfloat16, not float32
  bool lends;                                      // its output is used up before its next call, and so needs no copy
  std::function<std::span<float>(Size rows)> run;  // gives dense rows, which last until the next call
};

// A small number for each param's name, so that a pass finds patches without hashing.
size_t number_of(const std::string& name);

// Params, terms and patches mean what loader/weights.py says.
struct Linear {
  size_t number;
  Matrix matrix;
  Vector bias;
  bool rounds = false;  // its own product may take activations in bfloat16, or as integers
  std::optional<Delegate> delegate;
};

struct Norm {
  size_t number;
  Vector weight;
  float epsilon, offset;  // the offset is added to each weight
};

// Of a depthwise convolution.
struct Filter {
  size_t number;
  Vector weight, bias;  // the weight is [column][tap]
};

struct Term {
  Size start;
  Matrix matrix;
  std::optional<Matrix> down;
  float factor;
  bool replaces;

  Size end() const { return start + matrix.rows; }
};

struct Patch {
  Patch(std::vector<Term> terms, Vector scale, Vector bias);

  std::vector<Term> terms;  // the dense ones first
  Vector scale, bias;
  Size outputs = 0, inputs = 0;  // that its terms reach and read
};

struct Variant {
  Variant() = default;
  Variant(const Variant&) = delete;

  std::vector<std::unique_ptr<Patch>> patches;  // by the param's number
};

// Neighbouring rows of a batch that use one variant.
struct Segment {
  Size first, count;
  const Variant* variant;

  const Patch* patch(size_t param) const {
    return variant && param < variant->patches.size() ? variant->patches[param].get() : nullptr;
  }
};

struct Segments {
  void append(Size count, const Variant* variant) {
    require(count > 0 && count <= kMostDimension, "a segment needs rows");
    if (!list.empty() && list.back().variant == variant) list.back().count += count;
    else list.push_back({rows, count, variant});
    rows += count;
  }

  std::vector<Segment> list;
  Size rows = 0;
};

}  // namespace sublet
