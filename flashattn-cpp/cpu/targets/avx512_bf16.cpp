// The kernels for AVX-512 with its bf16 dot product.
#define FA_TARGET avx512_bf16
#define FA_LANES 16
#define FA_BF16_DOT 1

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kAvx512Bf16Kernels = avx512_bf16::table();
