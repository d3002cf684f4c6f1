// Brings rows of tensors into the L2 cache while the products run.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE void prefetch_bytes(const void* first, ptrdiff_t count) {
  const auto* bytes = static_cast<const char*>(first);
  for (ptrdiff_t i = 0; i < count; i += 64) __builtin_prefetch(bytes + i, 0, 2);
  __builtin_prefetch(bytes + count - 1, 0, 2);
}

FA_INLINE void prefetch_row(Slice row) {
  if (row.stride == 1) prefetch_bytes(row.data, ptrdiff_t{row.count} * bytes_of(row.type));
}

// One head's rows are too far apart for the hardware prefetcher, and a burst of prefetches stalls
// like a burst of loads. So rows queue here, and `step` prefetches one.
class Prefetcher {
 public:
  // A hint: it is dropped if too many rows are waiting.
  FA_INLINE void add(Slice row) {
    if (row.stride != 1 || count_ == kCapacity) return;
    rows_[count_++] = {row.data, ptrdiff_t{row.count} * bytes_of(row.type)};
  }

  FA_INLINE void step() {
    if (next_ == count_) return;
    const Span row = rows_[next_++];
    prefetch_bytes(row.first, row.bytes);
  }

  FA_INLINE void finish() {
    while (next_ != count_) step();
    next_ = count_ = 0;
  }

 private:
  struct Span {
    const void* first;
    ptrdiff_t bytes;
  };

  static constexpr int kCapacity = 256;
  Span rows_[kCapacity];
  int count_ = 0;
  int next_ = 0;
};

}  // namespace flashattn::cpu::FA_TARGET
