// What a kernel compiled for the host asks of the emulator. Each lane is a fiber.
#pragma once

#include <cstdint>

namespace flashattn::emulator {

inline constexpr int kWaveLanes = 64;

// Four registers of a lane.
using Quad = uint32_t __attribute__((vector_size(16)));

// What the lanes of a wave do together. The comments give a lane's operands.
enum class Operation : int {
  kPermute,    // {x, 4 * the lane to read}
  kFirstLane,  // {x}
  kBallot,     // {condition}
  kMfmaFp16,   // {a, a, b, b} and the sums
  kMfmaBf16,
  kWaveBarrier,
  kBlockBarrier,
  kReturn
};

struct Fiber {
  Quad result;  // of the operation at which it stopped
  void* stack;
  const void* instruction;
};

struct Handover {
  Fiber* from;
  Fiber* to;
};

// Notes that the running lane has reached an operation, and chooses who runs next.
Handover arrive(Operation operation, Quad operands, Quad sums);

// Returns when `from` is resumed, with its result. It is a jump at each call site and not a shared
// function, whose returns the processor would mispredict for every lane.
inline __attribute__((always_inline)) Quad switch_fibers(Handover handover) {
  static_assert(__builtin_offsetof(Fiber, stack) == 16 && sizeof(Fiber) == 32);
  Quad result;
  asm volatile(
      "lea -128(%%rsp), %%rsp\n"  // past the red zone
      "push %%rbp\n"
      "push %%rbx\n"
      "lea 1f(%%rip), %%rcx\n"
      "mov %%rsp, 16(%%rax)\n"
      "mov %%rcx, 24(%%rax)\n"
      "mov 16(%%rdx), %%rsp\n"
      "jmp *24(%%rdx)\n"
      "1: pop %%rbx\n"
      "pop %%rbp\n"
      "lea 128(%%rsp), %%rsp\n"
      "vmovaps (%%rdx), %0\n"
      : "=x"(result), "+a"(handover.from), "+d"(handover.to)
      :
      : "rcx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
        "xmm14", "xmm15", "memory", "cc");
  return result;
}

// A lane always gets the same answer from each of these.
__attribute__((const)) unsigned thread_in_block();
__attribute__((const)) unsigned block_in_grid();
__attribute__((const)) unsigned threads_of_block();
__attribute__((const)) unsigned blocks_of_grid();
__attribute__((const)) unsigned char* dynamic_lds();

// The section flashattn_kernels has one of these for each kernel that is launched.
struct HostKernel {
  void (*address)();
  void (*run)(void (*address)(), void* const* arguments);
  uint64_t parameter_bytes;  // without any padding between them
};

}  // namespace flashattn::emulator
