// Backward may be given a shard of the keys, with an lse that was merged over all shards.
#pragma once

#include "common/numbers.h"

namespace flashattn {

// Whether a coarse lse exceeds the row's own row_max + log_sum, and so must be used as it is. The
// tolerance allows for forward's summing a dot product, with partial sums up to `partial_sum`, in
// another order. It is wider for 16-bit types, as tensor cores round towards zero.
FA_INLINE bool is_of_more_keys(Type type, float lse, float row_max, float log_sum,
                               float partial_sum) {
  const float size = greater(lse < 0 ? -lse : lse, partial_sum);
  return !(lse - row_max - log_sum <= size * (type == Type::kFp32 ? 0x1p-20F : 0x1p-18F));
}

// Estimates `partial_sum` from the amax of q and of the keys.
FA_INLINE float partial_sum_of(float largest_q, float largest_k, float scale, int channels) {
  return largest_q * largest_k * (scale < 0 ? -scale : scale) *
         __builtin_sqrtf(static_cast<float>(channels));
}

}  // namespace flashattn
