// What the environment chooses. docs/rocm.md lists the variables.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flashattn::emulator {

struct Settings {
  std::vector<std::string> gpus;  // the architecture of each
  uint64_t seed;
  int64_t work_limit;  // of a stream
};

// Throws Failure if a variable is malformed.
const Settings& settings();

}  // namespace flashattn::emulator
