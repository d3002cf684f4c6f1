// Division by a number that is fixed for a whole launch, as a multiplication and a shift.
#pragma once

#include "common/portability.h"

namespace flashattn {

class Divisor {
 public:
  Divisor() = default;

  // `value` is positive.
  Divisor(int value) : value_(value) {  // NOLINT(google-explicit-constructor): it is that number
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value));
  }

  FA_INLINE operator int() const { return value_; }  // NOLINT(google-explicit-constructor)

  // Exact for every x that is not negative.
  FA_INLINE friend int operator/(int x, const Divisor& d) {
    const uint32_t doubled = 2 * static_cast<uint32_t>(x);
    const uint64_t product = uint64_t{doubled} * d.multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> d.shift_);
  }

  FA_INLINE friend int operator%(int x, const Divisor& d) { return x - x / d * d.value_; }

  FA_INLINE friend int ceil_div(int x, const Divisor& d) { return (x + d.value_ - 1) / d; }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1U << 31;
};

}  // namespace flashattn
