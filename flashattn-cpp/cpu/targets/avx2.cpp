// The kernels for AVX2 with FMA and F16C.
#define FA_TARGET avx2
#define FA_LANES 8
#define FA_BF16_DOT 0

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kAvx2Kernels = avx2::table();
