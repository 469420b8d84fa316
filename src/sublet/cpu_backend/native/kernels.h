// The boundary of the code that is compiled once for each instruction set. Only plain data crosses
// it, already checked: a standard template used on both sides would be linked once, perhaps in a
// form that this CPU cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sublet {

using Size = std::ptrdiff_t;

constexpr Size kPanelRows = 16;
constexpr Size kLineBytes = 64;
constexpr Size kUnitPanels = 3;  // a product is handed to threads in units of this many panels
constexpr Size kUnitRows = kUnitPanels * kPanelRows;
constexpr Size kGroupColumns = 64;  // int8 weights and activations have a scale for each group
constexpr Size kBlockTokens = 16;
constexpr Size kTileQueries = 6;

constexpr Size kCodedColumns = 32;  // in a step of a delta

enum class Format { f32, bf16, f16, int8, fp8, int4, int4g32, fp4, dense1, dense2, dense3, dense4, sparse2, sparse4 };

// Laid out as loader/matrix.py describes.
struct Matrix {
  Format format;
  Size rows, columns;
  Size steps;  // in a panel; a step is the shortest run of lines that holds whole columns
  Size panel_bytes;
  const uint8_t* panels;
  const float *levels, *row_scales;  // of a delta; otherwise null
  const uint32_t* order;             // the input that each column multiplies, or null
};

// out = factor * x * matrix^T, or out += that. Rows of x are followed by zeros up to a whole step.
struct Product {
  const Matrix* matrix;
  const float* x;
  Size x_stride, rows;
  float* out;
  Size out_stride;
  float factor = 1;
  bool accumulates = false;
  // x again, for the CPU's dot products: in groups of integers, or in bfloat16 with the same stride.
  const void* quantized = nullptr;
  const uint16_t* rounded = nullptr;
  // A dense delta in the shape of a bfloat16 matrix. Its multiple is added to each weight beforehand.
  const Matrix* delta = nullptr;
  float delta_factor = 1;
};

struct Bytes {
  const uint8_t *begin, *end;
};

// Some units of a product, and memory that is worth fetching meanwhile, as it will be read soon.
struct Units {
  const Product* product;
  Size first, end;
  const Bytes *wanted = nullptr, *wanted_end = nullptr;
};

// One KV head of one layer of one sequence. Each block holds keys as [width][16 tokens], then
// values as [16 tokens][width], in float16. In 8 bits, the keys' scales and the values' follow.
struct KvHead {
  uint16_t* first_block;
  Size block_stride;
  const int32_t* blocks;
  Size size, width;  // the head's size, and that rounded up to 16
  bool is_8_bit;
};

struct Query {
  const float* vector;
  float* out;
  Size first, last;  // the positions that it attends to, both included
  const float* sink;  // a score with no value, or null
};

struct SamplingMetadata {
  const float* logits;
  Size count;
  float temperature;
  Size top_k;
  float top_p, min_p;
  double uniform;
};

// Floats of scratch that a kernel needs for a row, a context or a vocabulary of this length.
constexpr Size padded(Size length) { return (length + 63) / 64 * 64 + 64; }

// One head's matrix: a row for each column of a key, with zeros up to a multiple of kDeltaColumns.
constexpr Size kDeltaColumns = 64;
struct DeltaState {
  float* first;
  Size stride, key_size, value_size;
};

struct DeltaToken {
  const float *query, *key, *value;
  float* out;
  float decay, beta;
};

struct Kernels {
  const char* name;
  // Scratch: kUnitRows * padded(columns).
  void (*multiply)(const Units&, float* scratch);
  // out += factor * one row of the matrix. Scratch: kPanelRows * padded(columns).
  void (*add_row)(const Matrix&, Size row, float factor, float* out, float* scratch);
  // One row of x for the dot products of this matrix's format. Without any, it takes 0 bytes.
  void (*quantize)(const Matrix&, const float* x, void* out);
  void (*round)(const float* x, Size count, uint16_t* out);  // null without products of bfloat16
  Size (*quantized_bytes)(const Matrix&);
  void (*add)(float* x, const float* update, float factor, Size count);
  void (*normalize)(const float* x, const float* weight, float offset, Size count, float epsilon, float* out);
  void (*gate_silu)(const float* gate, const float* up, Size count, float* out);
  void (*gate_gelu)(const float* gate, const float* up, Size count, float* out);
  void (*gate_clamped)(const float* gate, const float* up, Size count, float* out);
  void (*gate_sigmoid)(const float* gate, const float* up, Size count, float* out);
  void (*cap)(float* x, float limit, Size count);
  void (*modulate)(float* x, const float* factors, Size count);
  // The filter has a row for each of the inputs, then the bias.
  void (*convolve)(const float* const* inputs, const float* filter, Size stride, Size taps, Size count, float* out);
  void (*delta_rule)(const DeltaState&, const DeltaToken*, Size count);
  void (*rotate)(float* head, const float* cosines, const float* sines, Size pairs);
  void (*store)(const KvHead&, Size position, const float* key, const float* value);
  // Up to kTileQueries. Scratch: kTileQueries * (padded(width) + padded(the last position)).
  void (*attend)(const KvHead&, const Query*, Size count, float* scratch);
  // Gives -1 if the logits are not finite. Scratch: padded(count).
  Size (*sample)(const SamplingMetadata&, float* scratch);
  float (*log_sum_exp)(const float* logits, Size count, float* scratch);
  // The machine's limits: the operations of a run of multiply-adds, and a read of memory.
  double (*burn)(Size rounds);
  float (*sum)(const float* values, Size count);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels, bf16_kernels;
}

}  // namespace sublet
