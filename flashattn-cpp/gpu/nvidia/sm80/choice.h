// The choice of a shape, for forward and backward.
#pragma once

#include "gpu/dispatch/obstacle.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia::sm80 {

// Up to here, the featured kernels have a faster path for a call whose only option is dropout.
// Models with larger heads seldom have it.
inline constexpr int kLargestDroppingHead = 64;

FA_INLINE bool only_drops(const Attention& a) {
  return !(a.softcap > 0 || a.alibi || a.has_tables() || a.kept);
}

// The first shape that `suits` and is built for the call's options. The last suits all.
template <class Shape, int kCount, class Suits>
int first_shape(const Attention& a, const Shape (&shapes)[kCount], const Suits& suits) {
  for (int i = 0; i < kCount - 1; ++i) {
    if ((shapes[i].has_featured || !a.is_featured()) && suits(shapes[i])) return i;
  }
  return kCount - 1;
}

// Calls `use` with the Config of a call's type and options, and of one of the first kShapes shapes.
template <template <Type, int, bool> class Config, int kShapes, class Use>
void with_config(const Attention& a, int shape, const Use& use) {
  constexpr int kShape = kShapes - 1;
  if constexpr (kShape > 0) {
    if (shape < kShape) return with_config<Config, kShape>(a, shape, use);
  }
  const bool fp16 = a.q.type == Type::kFp16;
  if constexpr (Config<Type::kBf16, kShape, false>::kShape.has_featured) {
    if (a.is_featured()) {
      return fp16 ? use(Config<Type::kFp16, kShape, true>{})
                  : use(Config<Type::kBf16, kShape, true>{});
    }
  }
  return fp16 ? use(Config<Type::kFp16, kShape, false>{})
              : use(Config<Type::kBf16, kShape, false>{});
}

}  // namespace flashattn::gpu::nvidia::sm80
