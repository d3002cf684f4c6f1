// A wave runs until it reaches the block's barrier, and only then the next, in an order drawn anew
// each time. Within a wave, each lane runs up to the next operation that needs them all.
#include "tests/emulator/grid.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "tests/emulator/failure.h"
#include "tests/emulator/image.h"
#include "tests/emulator/lds.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/wave.h"

namespace flashattn::emulator {
namespace {

// Not a multiple of a page, so that the tops of the stacks do not share their places in the cache.
constexpr size_t kStackBytes = 96 * 1024 + 17 * 64;

alignas(64) char stacks[kMostThreads * kStackBytes];

struct Place {
  Operation operation;
  const void* site;  // in the kernel's code

  bool operator!=(Place other) const { return operation != other.operation || site != other.site; }
};

constexpr Place kNowhere{Operation::kReturn, nullptr};

struct Grid {
  Launch launch;
  void* const* arguments;
  unsigned block;
  Wave waves[kMostThreads / kWaveLanes];

  Wave* wave;
  int lane;
  bool descending;  // the order of the lanes
  uint64_t behind;  // the active lanes that have yet to run in this round
  Place meeting;    // where the others wait
  Place barrier;    // where other waves wait

  Fiber host;
  hip::Status status;
  char cause[256];
};

Grid grid;

std::mt19937_64& dice() {
  static std::mt19937_64 engine(settings().seed);
  return engine;
}

Fiber* next_lane() {
  grid.lane = grid.descending ? 63 - __builtin_clzll(grid.behind) : __builtin_ctzll(grid.behind);
  grid.behind ^= uint64_t{1} << grid.lane;
  return &grid.wave->lanes[grid.lane];
}

Fiber* start_round() {
  grid.behind = grid.wave->active;
  grid.meeting = kNowhere;
  return next_lane();
}

// Keeps the first place, and refuses any other.
void agree(Place& agreed, Place place, const char* who) {
  if (agreed.site == nullptr) agreed = place;
  if (agreed != place) {
    stop(hip::kLaunchFailure, "%s diverge: they wait at +%#zx and at +%#zx", who,
         offset_in_image(agreed.site), offset_in_image(place.site));
  }
}

__attribute__((noinline)) Fiber* end_round() {
  spend(kWaveLanes);
  if (grid.wave->active == 0) return &grid.host;
  if (grid.meeting.operation == Operation::kBlockBarrier) {
    agree(grid.barrier, grid.meeting, "the waves of a block");
    return &grid.host;
  }
  execute(grid.meeting.operation, *grid.wave);
  return start_round();
}

[[noreturn]] void lane_main() {
  grid.launch.kernel->run(grid.launch.kernel->address, grid.arguments);
  switch_fibers(arrive(Operation::kReturn, Quad{}, Quad{}));
  __builtin_unreachable();
}

void start_lanes() {
  for (unsigned thread = 0; thread < grid.launch.threads; ++thread) {
    Wave& wave = grid.waves[thread / kWaveLanes];
    const unsigned lane = thread % kWaveLanes;
    wave.active = ~uint64_t{0} >> (kWaveLanes - 1 - lane);
    // As if it had been called.
    wave.lanes[lane].stack = stacks + (thread + 1) * kStackBytes - sizeof(void*);
    wave.lanes[lane].instruction = reinterpret_cast<const void*>(lane_main);
  }
}

void run_block() {
  start_lanes();
  lds::start_block();
  std::vector<int> waves((grid.launch.threads + kWaveLanes - 1) / kWaveLanes);
  std::iota(waves.begin(), waves.end(), 0);
  while (!waves.empty()) {
    grid.barrier = kNowhere;
    std::shuffle(waves.begin(), waves.end(), dice());
    for (const int wave : waves) {
      grid.wave = &grid.waves[wave];
      grid.descending = dice()() % 2 == 0;
      lds::enter_wave(wave);
      switch_fibers({&grid.host, start_round()});
      if (grid.status != hip::kSuccess) return;
    }
    const auto ended = [](int wave) { return grid.waves[wave].active == 0; };
    waves.erase(std::remove_if(waves.begin(), waves.end(), ended), waves.end());
    if (!waves.empty()) lds::pass_barrier();
  }
}

}  // namespace

Handover arrive(Operation operation, Quad operands, Quad sums) {
  Wave& wave = *grid.wave;
  const int lane = grid.lane;
  if (operation == Operation::kReturn) {
    wave.active ^= uint64_t{1} << lane;
  } else {
    agree(grid.meeting, {operation, __builtin_return_address(0)}, "the lanes of a wave");
    wave.operands[lane] = operands;
    wave.sums[lane] = sums;
  }
  return {&wave.lanes[lane], grid.behind != 0 ? next_lane() : end_round()};
}

unsigned thread_in_block() { return (grid.wave - grid.waves) * kWaveLanes + grid.lane; }
unsigned block_in_grid() { return grid.block; }
unsigned threads_of_block() { return grid.launch.threads; }
unsigned blocks_of_grid() { return grid.launch.blocks; }

void stop(hip::Status status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  (void)std::vsnprintf(grid.cause, sizeof grid.cause, format, values);
  va_end(values);
  grid.status = status;
  switch_fibers({&grid.wave->lanes[grid.lane], &grid.host});
  __builtin_unreachable();
}

void run(const Launch& launch, void* const* arguments, int64_t& allowance) {
  grid.launch = launch;
  grid.arguments = arguments;
  grid.status = hip::kSuccess;
  running = {allowance, reinterpret_cast<uintptr_t>(stacks), sizeof stacks, launch.device};
  lds::start_kernel(launch.lds_bytes);
  // Steps of any size that shares no factor with their number reach each block once.
  const uint64_t first = dice()() % launch.blocks;
  uint64_t step = dice()() % launch.blocks;
  while (std::gcd(step, uint64_t{launch.blocks}) != 1) ++step;
  for (uint64_t i = 0; i < launch.blocks && grid.status == hip::kSuccess; ++i) {
    grid.block = (first + i * step) % launch.blocks;
    run_block();
  }
  allowance = running.allowance;
  if (grid.status == hip::kSuccess) return;
  const size_t thread = (grid.wave - grid.waves) * kWaveLanes + grid.lane;
  throw Failure{grid.status, std::string(grid.cause) + ", in thread " + std::to_string(thread) +
                                 " of block " + std::to_string(grid.block)};
}

}  // namespace flashattn::emulator
