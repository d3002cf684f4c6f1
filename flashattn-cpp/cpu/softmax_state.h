// The scalar state of a row in softmax and merge, and their parallel loop.
#pragma once

#include <cmath>

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {

// The sum of e^x over some scaled scores x, as row_sum * e^row_max. In fp64 the product of a score
// and the scale is exact, and the number of pieces costs no accuracy.
struct SoftmaxState {
  double row_max = 0;
  double row_sum = 0;

  static SoftmaxState of_lse(float lse) {
    return lse == -kInfinity ? SoftmaxState{} : SoftmaxState{lse, 1};
  }

  bool is_empty() const { return row_sum == 0; }

  void add(SoftmaxState other) {
    if (other.is_empty()) return;
    if (is_empty()) {
      *this = other;
    } else if (other.row_max > row_max) {
      *this = {other.row_max, other.row_sum + row_sum * std::exp(row_max - other.row_max)};
    } else {
      row_sum += other.row_sum * weight_of(other);
    }
  }

  // The factor that turns the weights of a part of this into probabilities.
  float factor_for(SoftmaxState part) const {
    return part.is_empty() ? 0 : static_cast<float>(weight_of(part) / row_sum);
  }

  // e^(part.row_max - row_max), but 1 if both are infinite.
  double weight_of(SoftmaxState part) const {
    return part.row_max == row_max ? 1 : std::exp(part.row_max - row_max);
  }

  float lse() const {
    return is_empty() ? -kInfinity : static_cast<float>(row_max + std::log(row_sum));
  }
};

// `count` elements of a row, from the one at `column` on.
inline Slice slice_of(Columns tensor, Type type, int64_t row_offset, int64_t column,
                      int64_t count) {
  const int64_t at = (row_offset + column * tensor.stride) * bytes_of(type);
  return {static_cast<char*>(tensor.data) + at, type, tensor.stride, static_cast<int>(count)};
}

// How many threads are worth waking for `count` tasks of so many multiply-adds.
inline int threads_for(int64_t count, double work_of_each) {
  const auto tasks = static_cast<double>(count);
  return static_cast<int>(
      clamped<double>(lesser(tasks, tasks * work_of_each / kThreadWork), 1, threads()));
}

// Calls body(task, scratch) for each task below `count`, on as many threads as are worth waking and
// get `floats` of the workspace.
template <class Body>
void parallel_for(int64_t count, double work_of_each, Workspace workspace, int64_t floats,
                  const Body& body) {
  const uint64_t bytes = floats * sizeof(float);
  require_workspace(workspace, bytes);
  uint64_t seats = threads_for(count, work_of_each);
  if (bytes > 0) seats = lesser(seats, workspace.bytes / bytes);
  const auto draw = static_cast<int64_t>(greater(kTicketWork / work_of_each, 1.0));
  Tickets tickets;
  run_together(static_cast<int>(seats), [&](int seat) {
    float* const scratch = static_cast<float*>(workspace.data) + seat * floats;
    for (int64_t first = tickets.draw(draw); first < count; first = tickets.draw(draw)) {
      for (int64_t task = first; task < lesser(first + draw, count); ++task) body(task, scratch);
    }
  });
}

}  // namespace flashattn::cpu
