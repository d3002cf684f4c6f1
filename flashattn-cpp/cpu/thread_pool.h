// The threads that CPU calls share.
#pragma once

#include <atomic>
#include <cstdint>

namespace flashattn::cpu {

using SeatFunction = void (*)(const void* context, int seat) noexcept;

void run_seats(int seats, SeatFunction function, const void* context);

// Calls body(0) on this thread, and body(1) to body(seats - 1) on those of the pool's threads that
// come free before it returns; then waits for them. So any one call of `body` must be able to do
// all of the work, by drawing Tickets. Every call runs in FloatMode.
template <class Body>
void run_together(int seats, const Body& body) {
  run_seats(
      seats,
      [](const void* context, int seat) noexcept { (*static_cast<const Body*>(context))(seat); },
      &body);
}

// Waits until another thread of the same call, which is at work, has raised `progress` to `goal`.
void await_progress(const std::atomic<int>& progress, int goal);

// Hands out each number from 0 on once.
class alignas(64) Tickets {
 public:
  // Returns the first of `count` numbers in a row.
  int64_t draw(int64_t count) { return next_.fetch_add(count, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> next_{0};
};

}  // namespace flashattn::cpu
