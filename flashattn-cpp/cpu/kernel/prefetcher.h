// Brings rows of tensors into the L2 cache while the products run.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace flashattn::cpu::FA_TARGET {

// One head's rows are too far apart for the hardware prefetcher, and a burst of prefetches stalls
// like a burst of loads. So rows queue here, and `step` prefetches one.
class Prefetcher {
 public:
  // A hint: it is dropped if too many rows are waiting.
  FA_INLINE void add(Slice row) {
    if (row.stride != 1 || count_ == kCapacity) return;
    const auto* begin = static_cast<const char*>(row.data);
    rows_[count_++] = {begin, begin + ptrdiff_t{row.count} * bytes_of(row.type)};
  }

  FA_INLINE void step() {
    if (next_ == count_) return;
    const Bytes row = rows_[next_++];
    for (ptrdiff_t i = 0; i < row.end - row.begin; i += 64) __builtin_prefetch(row.begin + i, 0, 2);
    __builtin_prefetch(row.end - 1, 0, 2);
  }

  FA_INLINE void finish() {
    while (next_ != count_) step();
    next_ = count_ = 0;
  }

 private:
  struct Bytes {
    const char* begin;
    const char* end;
  };

  static constexpr int kCapacity = 256;
  Bytes rows_[kCapacity];
  int count_ = 0;
  int next_ = 0;
};

}  // namespace flashattn::cpu::FA_TARGET
