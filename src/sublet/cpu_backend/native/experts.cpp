// A layer of experts: a queue of rows for each, and one expert's products for its whole queue.
#include <cmath>
#include <numeric>

#include "device.h"

namespace sublet {
namespace {

// Puts the `count` best experts first. Unlike a library's sort, it is safe with scores that are NaN.
void choose(const float* scores, Size count, std::vector<Size>& experts) {
  std::iota(experts.begin(), experts.end(), 0);
  for (Size place = 0; place < count; place++) {
    Size best = place;
    for (Size at = place + 1; at < Size(experts.size()); at++)
      if (scores[experts[at]] > scores[experts[best]]) best = at;
    std::swap(experts[place], experts[best]);
  }
}

// The segments of some of a batch's rows, which come in rising order.
Segments segments_of(const std::vector<Size>& rows, const Segments& batch) {
  Segments some;
  auto segment = batch.list.begin();
  for (const Size row : rows) {
    while (row >= segment->first + segment->count) ++segment;
    some.append(1, segment->variant);
  }
  return some;
}

}  // namespace

void Queue::scale(const Norm& factors, Size expert, const Segments& batch) {
  require(expert >= 0 && expert < Size(factors.weight.size()) && rows.back() < batch.rows,
          "the queue does not fit the factors and the segments");
  const auto own = norm_weights(factors, segments_of(rows, batch), rows.size());
  for (size_t at = 0; at < rows.size(); at++) weights[at] *= own[at][expert];
}

std::vector<std::pair<Size, Queue>> Device::route(const Rows& scores, Size per_row, bool normalises, float factor) {
  require(per_row > 0 && per_row <= scores.width, "an impossible number of experts for each row");
  std::vector<Queue> queues(scores.width);
  std::vector<Size> experts(scores.width);
  for (Size row = 0; row < scores.count; row++) {
    choose(scores[row], per_row, experts);
    const auto weight = [&](Size place) { return std::exp(scores[row][experts[place]] - scores[row][experts[0]]); };
    float total = 0;
    for (Size place = 0; place < (normalises ? per_row : scores.width); place++) total += weight(place);
    for (Size place = 0; place < per_row; place++) {
      Queue& queue = queues[experts[place]];
      queue.rows.push_back(row);
      queue.weights.push_back(weight(place) / total * factor);
    }
  }
  std::vector<std::pair<Size, Queue>> busy;
  for (Size expert = 0; expert < scores.width; expert++)
    if (!queues[expert].rows.empty()) busy.emplace_back(expert, std::move(queues[expert]));
  return busy;
}

void Device::add_expert(Rows& hidden, const Rows& x, const Queue& queue, const Linear& gate_up,
                        const Linear& down, const Segments& batch, const std::string& activation) {
  require(hidden.count == x.count && batch.rows == x.count, "the rows do not fit each other and the segments");
  const Rows inputs = select(x, queue.rows);
  const Segments segments = segments_of(queue.rows, batch);
  const Rows outputs = linear(gate(linear(inputs, gate_up, segments), activation), down, segments);
  require(outputs.width == hidden.width, "the expert does not fit the rows");
  const Turn turn(*this);
  for_rows(outputs.count,
           [&](Size at, int) { kernels_.add(hidden[queue.rows[at]], outputs[at], queue.weights[at], hidden.width); });
}

}  // namespace sublet
