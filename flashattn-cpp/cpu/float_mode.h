// The floating-point mode that the kernels run in.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace flashattn::cpu {

// In its scope the thread rounds to nearest, traps nothing, and flushes fp32 subnormals to zero: a
// softmax makes many, and they can take a hundred cycles each. fp16 subnormals are normal in fp32,
// and are kept. It restores the thread's mode and flags.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kKernelMode); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using State = uint32_t;
  static constexpr State kKernelMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | 0x40U;  // 0x40 is DAZ
  static State get() { return _mm_getcsr(); }
  static void set(State state) { _mm_setcsr(state); }
#elif defined(__aarch64__)
  struct State {
    uint64_t control;
    uint64_t status;
  };
  static constexpr State kKernelMode{uint64_t{1} << 24, 0};  // FPCR.FZ
  static State get() {
    State state{};
    asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(state.control), "=r"(state.status));
    return state;
  }
  static void set(State state) {
    asm volatile("msr fpcr, %0\n\tmsr fpsr, %1" ::"r"(state.control), "r"(state.status) : "memory");
  }
#else
  // Other processors run in the caller's mode.
  using State = int;
  static constexpr State kKernelMode = 0;
  static State get() { return 0; }
  static void set(State /*state*/) {}
#endif

  State saved_;
};

}  // namespace flashattn::cpu
