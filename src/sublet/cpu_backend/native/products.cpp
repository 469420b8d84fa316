// Products, cut into tasks for the threads.
#include "device.h"

namespace sublet {
namespace {

// Small units, such as a LoRA's, go to a thread several at a time, up to about this much work.
constexpr Size kTaskMultiplies = 48 << 10;
constexpr Size kMostFetchedBytes = 256 << 10;  // by one task; more would only be evicted again

// Gives each task an equal share to fetch, in order, so that a thread fetches what it will read.
// The tasks point into the result.
std::vector<Bytes> share_out(const std::vector<Bytes>& wanted, std::vector<Units>& tasks) {
  std::vector<Bytes> shares;
  if (wanted.empty() || tasks.empty()) return shares;
  shares.reserve(wanted.size() + tasks.size());
  Size lines = 0;
  for (const Bytes& bytes : wanted) lines += (bytes.end - bytes.begin) / kLineBytes;
  const Size each = std::min(pieces(lines, tasks.size()) * kLineBytes, kMostFetchedBytes);
  auto source = wanted.begin();
  const uint8_t* at = source->begin;
  for (Units& task : tasks) {
    task.wanted = shares.data() + shares.size();
    for (Size left = each; left > 0 && source != wanted.end();) {
      const Size bytes = std::min(left, source->end - at);
      shares.push_back({at, at + bytes});
      at += bytes, left -= bytes;
      if (at == source->end && ++source != wanted.end()) at = source->begin;
    }
    task.wanted_end = shares.data() + shares.size();
  }
  return shares;
}

}  // namespace

void Device::multiply(const std::vector<Product>& products, const std::vector<Bytes>& wanted) {
  std::vector<Units> tasks;
  tasks.reserve(products.size());
  for (const Product& product : products) {
    const Size units = pieces(product.matrix->rows, kUnitRows);
    const Size each = pieces(kTaskMultiplies, product.rows * product.matrix->columns * kUnitRows);
    for (Size first = 0; first < units; first += each)
      tasks.push_back({&product, first, std::min(units, first + each)});
  }
  const std::vector<Bytes> shares = share_out(wanted, tasks);
  pool_.run(tasks.size(), [&](Size task, int thread) { kernels_.multiply(tasks[task], scratch(thread)); });
}

// The products' units take turns, so that the weights which they share are read from memory once.
void Device::multiply_in_step(const std::vector<Product>& products) {
  Size most_rows = 0;
  for (const Product& product : products) most_rows = std::max(most_rows, product.matrix->rows);
  std::vector<Units> tasks;
  for (Size unit = 0; unit * kUnitRows < most_rows; unit++)
    for (const Product& product : products)
      if (unit * kUnitRows < product.matrix->rows) tasks.push_back({&product, unit, unit + 1});
  pool_.run(tasks.size(), [&](Size task, int thread) { kernels_.multiply(tasks[task], scratch(thread)); });
}

}  // namespace sublet
