// What the core sees of the CPU back end.
#pragma once

#include <string>

#include "common/backend.h"

namespace flashattn::cpu {

const Backend& backend();

// The processor's model name.
std::string processor_name();

// These four implement the flashattn_cpu_* functions of the C ABI, and throw Error.
void set_threads(int threads);
int threads();
void set_instruction_set(const char* name);
const char* instruction_set();

}  // namespace flashattn::cpu
