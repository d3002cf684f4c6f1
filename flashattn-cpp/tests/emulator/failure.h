// How the emulator's parts fail. Its HIP functions turn this into a status.
#pragma once

#include <string>

#include "common/hip.h"

namespace flashattn::emulator {

struct Failure {
  hip::Status status;
  std::string cause;
};

inline void require(bool condition, hip::Status status, const char* cause) {
  if (!condition) throw Failure{status, cause};
}

}  // namespace flashattn::emulator
