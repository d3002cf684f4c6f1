// Rounding to e4m3 on Hopper.
#pragma once

#include "cuda/warp.cuh"

namespace flashattn::sm90 {

// The first goes into the lowest byte.
FA_DEVICE uint32_t pack_e4m3(float x0, float x1, float x2, float x3) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(x0), "f"(x1), "f"(x2), "f"(x3));
  return codes;
}

}  // namespace flashattn::sm90
