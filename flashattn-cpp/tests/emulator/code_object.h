// What HIP learns about kernels from their real machine code's metadata.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flashattn::emulator {

struct Parameter {
  uint64_t offset;
  uint64_t bytes;
};

struct KernelFacts {
  std::string name;
  uint64_t most_threads;
  uint64_t static_lds_bytes;
  std::vector<Parameter> parameters;  // but for the hidden ones
};

// The kernels that an offload bundle has for an architecture, such as gfx942. Throws Failure.
std::vector<KernelFacts> read_bundle(const void* image, const std::string& architecture);

}  // namespace flashattn::emulator
