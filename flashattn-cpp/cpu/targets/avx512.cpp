// The kernels for AVX-512 F, BW, DQ and VL.
#define FA_TARGET avx512
#define FA_LANES 16
#define FA_BF16_DOT 0

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kAvx512Kernels = avx512::table();
