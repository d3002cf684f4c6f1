// Carves arrays out of a workspace, one after another.
#pragma once

#include "common/views.h"

namespace flashattn::gpu {

class Carver {
 public:
  static constexpr uint64_t kAlignment = 256;  // of a workspace, and of each array

  // While a call is only planned there is no workspace, and addresses only have its alignment.
  explicit Carver(void* workspace)
      : start_(workspace != nullptr ? reinterpret_cast<uintptr_t>(workspace) : kAlignment) {}

  void* at(uint64_t offset) const {
    return reinterpret_cast<void*>(start_ + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  template <class Element>
  Element* take(uint64_t count) {
    void* const first = at(bytes_);
    bytes_ += round_up(count * sizeof(Element), kAlignment);
    return static_cast<Element*>(first);
  }

  // Of all that was taken.
  uint64_t bytes() const { return bytes_; }

 private:
  uintptr_t start_;
  uint64_t bytes_ = 0;
};

}  // namespace flashattn::gpu
