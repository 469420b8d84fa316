// A layer's own product, computed by another library between two of our loops.
#include <bit>
#include <cmath>

#include "device.h"

namespace sublet {
namespace {

constexpr uint32_t kExponent = 0x7f800000;

bool is_finite(const float* values, Size count) {
  uint32_t overflows = 0;
  for (Size at = 0; at < count; at++) overflows |= (std::bit_cast<uint32_t>(values[at]) & kExponent) == kExponent;
  return !overflows;
}

// To the nearest, and ties to even.
void round_to_bfloat16(const float* values, Size count, uint16_t* out) {
  for (Size at = 0; at < count; at++) {
    const uint32_t bits = std::bit_cast<uint32_t>(values[at]);
    out[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

}  // namespace

Rows Device::delegate(const Rows& x, const Linear& layer, Size width) {
  const Delegate& other = *layer.delegate;
  const Size columns = other.columns, outputs = layer.matrix.rows;
  require(other.rows > 0 && columns >= x.width && columns <= x.stride - 16, "the staging area does not fit the rows");

  const auto product = [&](Size first, Size count) {
    std::vector<uint8_t> finite(count);  // rounding and quantising can hide an overflow
    {
      const Turn turn(*this);
      for_rows(count, [&](Size row, int) {
        const float* const from = x[first + row];
        finite[row] = is_finite(from, columns);
        if (other.rounds) round_to_bfloat16(from, columns, reinterpret_cast<uint16_t*>(other.staging) + row * columns);
        else std::copy_n(from, columns, reinterpret_cast<float*>(other.staging) + row * columns);
      });
      pool_.rest();
    }
    // Between turns: it waits for Python's lock, whose holder may be waiting for a turn.
    const std::span<float> values = other.run(count);
    require(Size(values.size()) >= count * outputs, "the delegate's product does not fit the layer");
    Rows borrowed(count, outputs, values.data());
    for (Size row = 0; row < count; row++)
      if (!finite[row]) std::fill_n(borrowed[row], outputs, NAN);
    return borrowed;
  };

  if (other.lends && x.count <= other.rows && width == outputs) return product(0, x.count);
  Rows out(x.count, width);
  for (Size first = 0; first < x.count; first += other.rows) {
    const Rows part = product(first, std::min(other.rows, x.count - first));
    const Turn turn(*this);
    for_rows(part.count, [&](Size row, int) { std::copy_n(part[row], outputs, out[first + row]); });
  }
  return out;
}

}  // namespace sublet
