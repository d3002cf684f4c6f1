// Runs a kernel on the calling thread. Only one thread at a time may be in the emulator.
#pragma once

#include <string>

#include "common/hip.h"
#include "tests/emulator/lane.h"

namespace flashattn::emulator {

inline constexpr unsigned kMostThreads = 1024;

struct Launch {
  const HostKernel* kernel;
  unsigned blocks;
  unsigned threads;
  unsigned lds_bytes;
  int device;
};

// Throws Failure for what the kernel does wrong. Takes its work off `allowance`, and fails if that
// runs out. A unit is one memory access, or a lane's part in an operation of its wave.
void run(const Launch& launch, void* const* arguments, int64_t& allowance);

// Ends the kernel from one of its lanes; `run` then throws.
[[noreturn]] __attribute__((format(printf, 2, 3), cold)) void stop(hip::Status status,
                                                                   const char* format, ...);

// What the checks of every access need to have at hand.
struct Running {
  int64_t allowance;
  uintptr_t stacks;  // the lanes' own memory
  uintptr_t stacks_bytes;
  int device;
};

inline Running running;

inline void spend(int64_t work) {
  running.allowance -= work;
  if (running.allowance < 0) stop(hip::kLaunchTimeOut, "over the emulator's work limit");
}

}  // namespace flashattn::emulator
