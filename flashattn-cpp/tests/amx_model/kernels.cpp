// cpu/targets/amx.cpp, on the model.
#include "tests/amx_model/model.h"

#define FA_TARGET amx
#define FA_LANES 16
#define FA_BF16_DOT 1
#define FA_TMM "tests/amx_model/model.h"
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
#define _mm512_cvtne2ps_pbh tmm::round_to_bf16

#include "cpu/kernel/table.h"

const flashattn::cpu::Kernels flashattn::cpu::kAmxKernels = amx::table();
