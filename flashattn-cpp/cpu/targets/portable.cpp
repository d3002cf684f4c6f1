// The kernels for any processor, on 128-bit vectors and with no intrinsics.
#define FA_TARGET portable
#define FA_LANES 4
#define FA_BF16_DOT 0

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kPortableKernels = portable::table();
