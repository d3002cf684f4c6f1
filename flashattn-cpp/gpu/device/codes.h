// Packs quantised numbers, for GPUs with no instruction for it.
#pragma once

#include "common/quantised.h"

namespace flashattn::gpu {

// The first goes into the low byte.
FA_INLINE uint32_t to_code_word(Type type, float a, float b, float c, float d) {
  return to_code(type, a) | to_code(type, b) << 8 | to_code(type, c) << 16 | to_code(type, d) << 24;
}

}  // namespace flashattn::gpu
