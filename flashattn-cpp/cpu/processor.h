// The choice of kernels for this processor.
#pragma once

#include "cpu/kernels.h"

namespace flashattn::cpu {

// The selected kernels. Another thread may select others, so a call asks only once.
const Kernels& kernels();

}  // namespace flashattn::cpu
