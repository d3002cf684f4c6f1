// Backward may be given a shard of the keys, with an lse that was merged over all shards.
#pragma once

#include "common/numbers.h"

namespace flashattn {

// Whether a coarse lse has weight that a row's own maximum and sum lack. It then has to serve as it
// is. Rounding alone explains a little, as forward may have summed a score's terms in another
// order: `partial_sum` is how large such sums may get. Tensor cores, which the 16-bit types take,
// round towards zero.
FA_INLINE bool is_of_more_keys(Type type, float lse, float row_max, float log_sum,
                               float partial_sum) {
  const float size = greater(lse < 0 ? -lse : lse, partial_sum);
  return !(lse - row_max - log_sum <= size * (type == Type::kFp32 ? 0x1p-20F : 0x1p-18F));
}

// That of a row whose q and keys have channels of at most these magnitudes.
FA_INLINE float partial_sum_of(float largest_q, float largest_k, float scale, int channels) {
  return largest_q * largest_k * (scale < 0 ? -scale : scale) *
         __builtin_sqrtf(static_cast<float>(channels));
}

}  // namespace flashattn
