// The emulator's own library, which holds the kernels compiled for the host.
#pragma once

#include <string>
#include <vector>

#include "tests/emulator/lane.h"

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];  // NOLINT

namespace flashattn::emulator {

struct Symbol {
  std::string name;
  const void* address;
  size_t bytes;
};

// Its functions and variables. The library must not be stripped.
const std::vector<Symbol>& own_symbols();

// The kernel that has the same mangled name as one in a code object. Throws Failure.
const HostKernel& host_kernel(const std::string& name);

// What llvm-symbolizer takes.
inline size_t offset_in_image(const void* address) {
  // NOLINTNEXTLINE(clang-analyzer-security.PointerSub): it marks the start of the whole image
  return static_cast<const char*>(address) - __ehdr_start;
}

inline bool is_in_image(uintptr_t address) {
  return address - reinterpret_cast<uintptr_t>(__ehdr_start) < offset_in_image(_end);
}

}  // namespace flashattn::emulator
