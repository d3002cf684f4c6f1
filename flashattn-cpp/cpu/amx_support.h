// Whether this process may run the `amx` kernels.
#pragma once

#include <cstdint>

namespace flashattn::cpu {

enum class AmxSupport : uint8_t { kAbsent, kRefused, kGranted };

// For a processor with AVX-512. If it has AMX too, this asks Linux for the registers' use, which
// then holds for all threads of the process, and for good.
AmxSupport request_amx();

}  // namespace flashattn::cpu
