// How a unit of a product is covered with tiles, and how its weights reach the cache in time.
#pragma once

#include "formats.h"

namespace sublet::SUBLET_ISA {

// How much of what a thread will read next should be on its way from memory.
constexpr Size kPrefetchBytes = 6144;
// How much of a panel is multiplied between two turns of a `Fetcher`. With narrow vectors a line is
// so little work that a turn for each would take a tenth of the time.
constexpr Size kRunBytes = kLanes == 16 ? kLineBytes : 1024;

// The panels of one unit.
struct Panels {
  const uint8_t* first;
  Size count, bytes, steps;
  Size first_output;
};

INLINE Panels panels_of(const Matrix& matrix, Size first_row, Size most_panels) {
  const Size count = least(most_panels, (matrix.rows - first_row + kPanelRows - 1) / kPanelRows);
  const uint8_t* first = matrix.panels + first_row / kPanelRows * matrix.panel_bytes;
  return {first, count, matrix.panel_bytes, matrix.steps, first_row};
}

// With several tiles to a unit, arithmetic would leave the memory idle. This fetches the next unit
// and the wanted bytes meanwhile, an equal number of lines at each step.
struct Fetcher {
  Bytes now;
  const Bytes *later, *later_end;
  Size step_bytes = 0;

  INLINE void spread_over(Size steps) {
    Size bytes = now.end - now.begin;
    for (const Bytes* one = later; one < later_end; one++) bytes += one->end - one->begin;
    step_bytes = (bytes / kLineBytes + steps - 1) / steps * kLineBytes;
  }

  INLINE void step() {
    asm("" : "+m"(*this));  // in registers, it would push a tile's sums out of theirs
    if (step_bytes == 0) return;
    for (const uint8_t* const stop = now.begin + step_bytes; now.begin < stop; now.begin += kLineBytes)
      __builtin_prefetch(now.begin, 0, 2);
    if (now.begin < now.end) return;
    if (later < later_end) now = *later++;
    else step_bytes = 0;
  }
};

// Calls `body(step, ahead)` for each step of `Width` panels that are read side by side. `ahead` is
// how far on to prefetch: near their end, that is the start of the panels after them.
template <int Width, Size StepBytes, class Body>
INLINE void for_steps(const Panels& panels, Size panel, Fetcher& fetcher, Body body) {
  const Size each = kPrefetchBytes / Width;
  const bool is_long = panels.bytes > each;
  const uint8_t *step = panels.first + panel * panels.bytes, *const end = step + panels.bytes;
  const uint8_t* stop = is_long ? end - each : end;
  Size ahead = is_long ? each : kPrefetchBytes;
  for (; step < end; stop = end, ahead += (Width - 1) * panels.bytes) {
    do {
      fetcher.step();
      const uint8_t* const pause = least(step + kRunBytes, stop);
      do body(step, ahead), step += StepBytes;
      while (StepBytes < kRunBytes && step < pause);
    } while (step < stop);
  }
}

template <int Rows, int Vectors>
INLINE void write(const Tile<Rows, Vectors>& tile, const Product& product, Size row, Size output) {
  const Size count = product.matrix->rows - output, stride = product.out_stride;
  const float* const scales = product.matrix->row_scales;
  Floats factors[Vectors];
  UNROLL for (int v = 0; v < Vectors; v++)
    factors[v] = product.factor * (scales ? load(scales + output + v * kLanes) : splat(1));
  const bool accumulates = product.accumulates;
  float* const out = product.out + row * stride + output;
  if (count >= Vectors * kLanes) {
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < Vectors; v++) {
      float* const to = out + r * stride + v * kLanes;
      store(to, fma(tile.sums[r][v], factors[v], accumulates ? load(to) : Floats{}));
    }
    return;
  }
  // A copy, because indexing the tile itself by a variable would move it out of the registers.
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = tile.sums[r][v];
  for (Size r = 0; r < Rows; r++)
    for (Size at = 0; at < count; at += kLanes) {
      float* const to = out + r * stride + at;
      const Floats before = accumulates ? load_some(to, count - at) : Floats{};
      store_some(to, count - at, fma(sums[r][at / kLanes], factors[at / kLanes], before));
    }
}

// The step of codes for a group of activations. Codes cannot hold a value that is not finite, so
// the scale carries it on as NaN.
template <int Columns> INLINE float group_scale(const float* x, int most_code) {
  Floats peaks = {}, poison = {};
  UNROLL for (int at = 0; at < Columns; at += kLanes) {
    const Floats values = load(x + at);
    peaks = most(peaks, most(values, -values));
    poison += values - values;
  }
  return most(largest(peaks), 1e-30f) / most_code + total(poison);
}

// Whether a tile as wide as a unit, with its weights and input, fits in the registers.
constexpr bool fits_unit(int rows) { return (rows + 1) * kUnitPanels * kPanelVectors + 2 <= kRegisters; }

// Calls `tile<Rows, Width>(panel, row)` for tiles of nearly equal height: a short last one would run slowly.
template <int MostRows, class Body>
INLINE void for_tiles(const Product& product, const Panels& panels, Fetcher& fetcher, Body tile) {
  Size tiles = (product.rows + MostRows - 1) / MostRows;
  if (tiles > 1) {
    const Size run_steps = (kRunBytes * panels.steps + panels.bytes - 1) / panels.bytes;
    fetcher.spread_over(tiles * ((panels.steps + run_steps - 1) / run_steps) * (fits_unit(MostRows) ? 1 : panels.count));
  }
  for (Size row = 0; tiles > 0; tiles--) {
    const Size left = product.rows - row, rows = tiles == 1 ? left : (left + tiles - 1) / tiles;
    with_count<MostRows>(rows, [&]<int Rows>() INLINED {
      if constexpr (fits_unit(Rows))
        if (panels.count == kUnitPanels) return tile.template operator()<Rows, kUnitPanels>(0, row);
      for (Size panel = 0; panel < panels.count; panel++) tile.template operator()<Rows, 1>(panel, row);
    });
    row += rows;
  }
}

}  // namespace sublet::SUBLET_ISA
