// A parallel loop over tasks of equal cost.
#pragma once

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {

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
