// What an x86 processor says of itself.
#pragma once

#include <cpuid.h>

namespace flashattn::cpu {

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

// All zero if the processor has no such leaf.
inline Registers identify(unsigned leaf, unsigned subleaf = 0) {
  Registers r{};
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The kinds of register that the operating system saves when it switches threads.
inline unsigned saved_registers() {
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

inline bool has_bf16_dot() {
  constexpr unsigned kBf16Bit = 1U << 5;
  return identify(7).eax >= 1 && has_all(identify(7, 1).eax, kBf16Bit);
}

}  // namespace flashattn::cpu
