// Matrix products, straight from packed weights.
#pragma once

#include "dots.h"
#include "nibbles.h"

namespace sublet::SUBLET_ISA {

// The tallest tile whose sums, weights and input all stay in registers.
constexpr int kTileRows = kLanes == 16 ? 8 : (kRegisters - kPanelVectors - 2) / kPanelVectors;
// Up to this many rows, a quantised format is decoded in registers. Past it, decoding a unit once
// into scratch is cheaper than once for each tile. Both give the same bits.
constexpr int kDirectRows = 2;
constexpr int kNibbleRows = kLanes == 16 ? 4 : 5;

// Moves along a tile's columns of x. Without the empty assembly, each row and column would get an
// address register of its own.
#if defined(__AVX512F__)
template <int Rows> struct Cursor : Column {
  INLINE void advance(bool) {
    x++;
    if (Rows > 2) asm("" : "+r"(x));
  }
};
#else
// A narrow tile has registers to spare for its rows' starts, and no time to work them out again.
template <int Rows> struct Cursor {
  const uint8_t* starts[Rows];
  Size offset_bytes = 0;

  INLINE Cursor(Column first) {
    UNROLL for (int r = 0; r < Rows; r++) {
      starts[r] = reinterpret_cast<const uint8_t*>(first.x + r * first.stride);
      asm("" : "+r"(starts[r]));
    }
  }
  INLINE float operator[](int row) const { return load<float>(starts[row] + offset_bytes); }
  INLINE void advance(bool ends_step) {
    offset_bytes += sizeof(float);
    if (ends_step) asm("" : "+r"(offset_bytes));
  }
};
#endif

// A group's codes repeat their places every eight columns, so more would only slow the compiler.
template <class Reader> constexpr int kUnrolledColumns = requires { Reader::kIsGroup; } ? 8 : Reader::kColumns;

template <class Reader, class Body> INLINE void for_columns(Body body) {
  constexpr int kRun = kUnrolledColumns<Reader>;
  _Pragma("GCC unroll 1") for (int run = 0; run < Reader::kColumns / kRun; run++)
    UNROLL for (int column = 0; column < kRun; column++) body(run * kRun | column);
}

template <int Rows, int Width, class Reader>
__attribute__((noinline)) void multiply_tile(const Product& product, const Reader reader,
                                             const Panels& panels, Fetcher& fetcher, Size panel, Size row) {
  constexpr int kVectors = Width * kPanelVectors;
  const Size stride = product.x_stride, bytes = panels.bytes;
  Cursor<Rows> x{Column{product.x + row * stride, stride}};
  Tile<Rows, kVectors> tile;
  for_steps<Width, Reader::kLines * kLineBytes>(panels, panel, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    UNROLL for (int p = 0; p < Width; p++) UNROLL for (int l = 0; l < Reader::kLines; l++)
      __builtin_prefetch(step + p * bytes + l * kLineBytes + ahead);
    for_columns<Reader>([&](int column) INLINED {
      Floats weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++)
        weights[v] = reader.get(step + v / kPanelVectors * bytes, column, v % kPanelVectors);
      tile.add(x, weights);
      x.advance((column + 1) % kUnrolledColumns<Reader> == 0);
    });
  });
  write(tile, product, row, panels.first_output + panel * kPanelRows);
}

// One panel gives a row too few sums to hide an addition's latency, and a LoRA's first half is
// often no more. So here even and odd columns are summed apart, whatever the batch.
template <int Rows, class Reader>
__attribute__((noinline)) void thin_tile(const Product& product, const Reader reader, const Panels& panels,
                                         Fetcher& fetcher, Size row) {
  const float* x = product.x + row * product.x_stride;
  Tile<Rows, kPanelVectors> halves[2];
  for_steps<1, kLineBytes>(panels, 0, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    __builtin_prefetch(step + ahead);
    UNROLL for (int column = 0; column < 2; column++) {
      Floats weights[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; v++) weights[v] = reader.get(step, column, v);
      halves[column].add(Column{x++, product.x_stride}, weights);
    }
  });
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int v = 0; v < kPanelVectors; v++) halves[0].sums[r][v] += halves[1].sums[r][v];
  write(halves[0], product, row, 0);
}

template <int MostRows, class Reader>
INLINE void multiply_panels(const Product& product, const Reader& reader, const Panels& panels, Fetcher& fetcher) {
  if constexpr (Reader::kColumns == 2)
    if (product.matrix->rows <= kPanelRows)
      return for_tiles<kLanes == 16 ? MostRows : MostRows / 2>(product, panels, fetcher, [&]<int Rows, int>(Size, Size row) {
        thin_tile<Rows>(product, reader, panels, fetcher, row);
      });
  for_tiles<MostRows>(product, panels, fetcher, [&]<int Rows, int Width>(Size panel, Size row) {
    multiply_tile<Rows, Width>(product, reader, panels, fetcher, panel, row);
  });
}

INLINE Panels in_scratch(Panels panels, int step_columns, const float* scratch) {
  panels.first = reinterpret_cast<const uint8_t*>(scratch);
  panels.steps *= step_columns;
  panels.bytes = panels.steps * kLineBytes;
  return panels;
}

void multiply_floats(const Product& product, const Panels& panels, Fetcher& fetcher) {
  multiply_panels<kTileRows>(product, F32{}, panels, fetcher);
}

// The same panels in float32, in scratch.
template <class Reader> Panels decode(Reader reader, Panels panels, float* scratch) {
  float* out = scratch;
  for (Size panel = 0; panel < panels.count; panel++)
    for (Size index = 0; index < panels.steps; index++) {
      const uint8_t* step = panels.first + panel * panels.bytes + index * Reader::kLines * kLineBytes;
      UNROLL for (int l = 0; l < Reader::kLines; l++) __builtin_prefetch(step + l * kLineBytes + kPrefetchBytes);
      for_columns<Reader>([&](int column) INLINED {
        UNROLL for (int v = 0; v < kPanelVectors; v++, out += kLanes) store(out, reader.get(step, column, v));
      });
    }
  return in_scratch(panels, Reader::kColumns, scratch);
}

// A unit of a delta and of the matrix that it is added to, so that one product does for both.
template <class Delta> struct Merger {
  static constexpr Size kBaseStepBytes = Delta::kColumns / Bf16::kColumns * kLineBytes;
  Delta delta;
  Panels base;
  float scales[kUnitRows];

  INLINE Merger(const Product& product, const Panels& base) : delta(*product.delta), base(base) {
    for (Size at = 0; at < base.count * kPanelRows; at += kLanes)
      store(scales + at, product.delta_factor * load(product.delta->row_scales + base.first_output + at));
  }

  INLINE Floats get(const uint8_t* step, const uint8_t* base_step, Size panel, int column, int vector) const {
    const uint8_t* const pair = base_step + column / 2 * kLineBytes;
    if (column % 2 == 0 && vector == 0) __builtin_prefetch(pair + kPrefetchBytes / kUnitPanels);
    return fma(delta.get(step, column, vector), load(scales + panel * kPanelRows + vector * kLanes),
               Bf16{}.get(pair, column % 2, vector));
  }
};

template <int Rows, int Width, class Delta>
__attribute__((noinline)) void merged_tile(const Product& product, const Merger<Delta> merger, const Panels& panels,
                                           Fetcher& fetcher, Size panel) {
  constexpr int kVectors = Width * kPanelVectors;
  const Size bytes = panels.bytes, base_bytes = merger.base.bytes;
  const uint8_t* base = merger.base.first + panel * base_bytes;
  Column x{product.x, product.x_stride};
  Tile<Rows, kVectors> tile;
  for_steps<Width, Delta::kLines * kLineBytes>(panels, panel, fetcher, [&](const uint8_t* step, Size ahead) INLINED {
    UNROLL for (int p = 0; p < Width; p++) UNROLL for (int l = 0; l < Delta::kLines; l++)
      __builtin_prefetch(step + p * bytes + l * kLineBytes + ahead);
    UNROLL for (int column = 0; column < Delta::kColumns; column++, x.x++) {
      UNROLL for (int v = 0; v < kVectors; v++) {
        const int p = v / kPanelVectors;
        const Floats weights = merger.get(step + p * bytes, base + p * base_bytes, panel + p, column, v % kPanelVectors);
        UNROLL for (int r = 0; r < Rows; r++) add_product(tile.sums[r][v], splat(x[r]), weights);
      }
      asm volatile("" ::: "memory");  // or lines and scales are kept, in more registers than there are
    }
    base += merger.kBaseStepBytes;
  });
  write(tile, product, 0, panels.first_output + panel * kPanelRows);
}

template <class Delta> void multiply_merged(const Product& product, const Panels& base, Fetcher& fetcher, float* scratch) {
  const Merger<Delta> merger(product, base);
  const Panels panels = panels_of(*product.delta, base.first_output, kUnitPanels);
  if (product.rows <= kDirectRows)
    return for_tiles<kDirectRows>(product, panels, fetcher, [&]<int Rows, int Width>(Size panel, Size) {
      merged_tile<Rows, Width>(product, merger, panels, fetcher, panel);
    });
  float* out = scratch;
  const uint8_t *step = panels.first, *base_step = base.first;
  for (Size panel = 0; panel < panels.count; panel++)
    for (Size index = 0; index < panels.steps; index++) {
      UNROLL for (int l = 0; l < Delta::kLines; l++) __builtin_prefetch(step + l * kLineBytes + kPrefetchBytes);
      UNROLL for (int column = 0; column < Delta::kColumns; column++)
        UNROLL for (int v = 0; v < kPanelVectors; v++, out += kLanes) store(out, merger.get(step, base_step, panel, column, v));
      step += Delta::kLines * kLineBytes, base_step += merger.kBaseStepBytes;
    }
  multiply_floats(product, in_scratch(panels, Delta::kColumns, scratch), fetcher);
}

template <class Body> INLINE void for_units(const Units& units, Body body) {
  const Matrix& matrix = *units.product->matrix;
  for (Size unit = units.first; unit < units.end; unit++) {
    const Panels panels = panels_of(matrix, unit * kUnitRows, kUnitPanels);
    const Size bytes = panels.count * panels.bytes, next_bytes = (unit + 1) * kUnitRows < matrix.rows ? bytes : 0;
    const uint8_t* const next = panels.first + bytes;
    Fetcher fetcher{{next, next + next_bytes}, units.wanted, unit + 1 == units.end ? units.wanted_end : units.wanted};
    body(panels, fetcher);
  }
}

Size quantized_bytes(const Matrix& matrix) {
  Size bytes = 0;
#if defined(__AVX2__)
  with_nibbles(matrix.format, [&](auto weights) { bytes = matrix.steps * sizeof(ByteGroup<weights.kColumns>); });
#endif
#if SUBLET_DOTS
  if (matrix.format == Format::int8) bytes = matrix.steps * sizeof(QuantizedGroup);
#endif
  return bytes;
}

void quantize(const Matrix& matrix, const float* x, void* out) {
#if defined(__AVX2__)
  with_nibbles(matrix.format, [&]<class Weights>(Weights) { quantize_bytes<Weights>(x, matrix.steps, out); });
#endif
#if SUBLET_DOTS
  if (matrix.format == Format::int8) quantize_groups(x, matrix.steps, out);
#endif
}

void multiply(const Units& units, float* scratch) {
  const Product& product = *units.product;
  if (product.delta)
    return with_count<4>(int(product.delta->format) - int(Format::dense1) + 1, [&]<int Bits>() {
      for_units(units, [&](const Panels& panels, Fetcher& fetcher) {
        multiply_merged<Dense<Bits>>(product, panels, fetcher, scratch);
      });
    });
#if defined(__AVX2__)
  const auto multiply_nibbles = [&]<class Weights>(Weights) {
    for_units(units, [&](const Panels& panels, Fetcher& fetcher) {
      for_tiles<kNibbleRows>(product, panels, fetcher, [&]<int Rows, int Width>(Size panel, Size row) {
        nibble_tile<Rows, Width, Weights>(product, panels, fetcher, panel, row);
      });
    });
  };
  if (product.quantized && with_nibbles(product.matrix->format, multiply_nibbles)) return;
#endif
#if SUBLET_DOTS
  if (product.quantized || product.rounded)
    return for_units(units, [&](const Panels& panels, Fetcher& fetcher) { dot_panels(product, panels, fetcher); });
#endif
  with_reader(*product.matrix, [&]<class Reader>(Reader reader) {
    for_units(units, [&](const Panels& panels, Fetcher& fetcher) {
      if constexpr (Reader::kColumns <= 2) multiply_panels<kTileRows>(product, reader, panels, fetcher);
      else if (product.rows <= kDirectRows) multiply_panels<kDirectRows>(product, reader, panels, fetcher);
      else multiply_floats(product, decode(reader, panels, scratch), fetcher);
    });
  });
}

void add_row(const Matrix& matrix, Size row, float factor, float* out, float* scratch) {
  const Size lane = row % kPanelRows;
  if (matrix.row_scales) factor *= matrix.row_scales[row];
  with_reader(matrix, [&](auto reader) { decode(reader, panels_of(matrix, row - lane, 1), scratch); });
  for (Size column = 0; column < matrix.columns; column++) out[column] += factor * scratch[column * kPanelRows + lane];
}

}  // namespace sublet::SUBLET_ISA
