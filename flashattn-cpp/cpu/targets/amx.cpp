// The kernels for AVX-512 with AMX's products of bf16 matrices.
#define FA_TARGET amx
#define FA_LANES 16
#define FA_BF16_DOT 1
#define FA_TMM "cpu/targets/tmm_instructions.h"

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kAmxKernels = amx::table();
