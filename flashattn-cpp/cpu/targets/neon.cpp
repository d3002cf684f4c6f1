// The kernels for arm64's NEON, with its conversions of fp16 and its widening arithmetic.
#define FA_TARGET neon
#define FA_LANES 4
#define FA_BF16_DOT 0
#define FA_NEON

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kNeonKernels = neon::table();
