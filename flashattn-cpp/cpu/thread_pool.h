// The threads that CPU calls share.
#pragma once

#include <atomic>
#include <cstdint>

namespace flashattn::cpu {

using SeatFunction = void (*)(const void* context, int seat) noexcept;

void run_seats(int seats, SeatFunction function, const void* context);

// A parallel region. A seat is a thread's index in it: the caller runs body(0), and pool threads
// that come free before that returns take seats 1 to seats - 1. Seats may stay empty, so any one
// must be able to do all the work, by drawing Tickets. Waits for all; each runs in FloatMode.
template <class Body>
void run_together(int seats, const Body& body) {
  run_seats(
      seats,
      [](const void* context, int seat) noexcept { (*static_cast<const Body*>(context))(seat); },
      &body);
}

// Waits until a running thread of the same region has raised `progress` to `goal`.
void await_progress(const std::atomic<int>& progress, int goal);

// An atomic counter from which threads claim tasks.
class alignas(64) Tickets {
 public:
  // Claims `count` consecutive numbers, and returns the first.
  int64_t draw(int64_t count) { return next_.fetch_add(count, std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> next_{0};
};

}  // namespace flashattn::cpu
