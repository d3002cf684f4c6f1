// What softmax and merge know of a row between their vector steps, and how they share out work.
#pragma once

#include <cmath>

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {

// Stands for the sum of e^x over some scaled scores x, as sum * e^max. In fp64 the product of a
// score and the scale is exact, and the number of pieces costs no accuracy.
struct SoftmaxState {
  double max = 0;
  double sum = 0;

  static SoftmaxState of_lse(float lse) {
    return lse == -kInfinity ? SoftmaxState{} : SoftmaxState{lse, 1};
  }

  bool is_empty() const { return sum == 0; }

  void add(SoftmaxState other) {
    if (other.is_empty()) return;
    if (is_empty()) {
      *this = other;
    } else if (other.max > max) {
      *this = {other.max, other.sum + sum * std::exp(max - other.max)};
    } else {
      sum += other.sum * weight_of(other);
    }
  }

  // The factor that turns the weights of a part of this into probabilities.
  float factor_for(SoftmaxState part) const {
    return part.is_empty() ? 0 : static_cast<float>(weight_of(part) / sum);
  }

  // e^(part.max - max), where parts that are infinite weigh the same.
  double weight_of(SoftmaxState part) const {
    return part.max == max ? 1 : std::exp(part.max - max);
  }

  float lse() const { return is_empty() ? -kInfinity : static_cast<float>(max + std::log(sum)); }
};

// `count` elements of a row, from the one at `column` on.
inline Strip strip_of(Columns tensor, Type type, int64_t row_offset, int64_t column,
                      int64_t count) {
  const int64_t at = (row_offset + column * tensor.stride) * bytes_of(type);
  return {static_cast<char*>(tensor.data) + at, type, tensor.stride, static_cast<int>(count)};
}

// How many threads repay waking for `count` tasks, each of so many multiply-adds.
inline int threads_for(int64_t count, double work_of_each) {
  const auto tasks = static_cast<double>(count);
  return static_cast<int>(
      clamped<double>(lesser(tasks, tasks * work_of_each / kThreadWork), 1, threads()));
}

// Calls body(task, scratch) for each task below `count`, on as many threads as are worth it and
// have `share` floats of the workspace.
template <class Body>
void share_out(int64_t count, double work_of_each, Workspace workspace, int64_t share,
               const Body& body) {
  const uint64_t bytes = share * sizeof(float);
  require_workspace(workspace, bytes);
  uint64_t seats = threads_for(count, work_of_each);
  if (bytes > 0) seats = lesser(seats, workspace.bytes / bytes);
  const auto draw = static_cast<int64_t>(greater(kTicketWork / work_of_each, 1.0));
  Tickets tickets;
  run_together(static_cast<int>(seats), [&](int seat) {
    float* const scratch = static_cast<float*>(workspace.data) + seat * share;
    for (int64_t first = tickets.draw(draw); first < count; first = tickets.draw(draw)) {
      for (int64_t task = first; task < lesser(first + draw, count); ++task) body(task, scratch);
    }
  });
}

}  // namespace flashattn::cpu
