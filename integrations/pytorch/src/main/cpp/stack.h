// The arguments and results of a kernel, as PyTorch's dispatcher hands them over.
#pragma once

#include <cstring>
#include <optional>

#include "tensor.h"

namespace flashattn::torch {

// Read every argument, in the order of the schema, since the kernel owns them. Then give results.
class Stack {
 public:
  explicit Stack(Slot* slots) : argument_(slots), result_(slots) {}

  Tensor tensor() { return Tensor(as<Handle>(*argument_++)); }
  double number() { return as<double>(*argument_++); }
  bool flag() { return as<bool>(*argument_++); }

  // Backward gets an absent mask as one that is present and undefined.
  Tensor optional_tensor() {
    Tensor tensor(optional<Handle>().value_or(nullptr));
    if (tensor && tensor->impl == libtorch().undefined) tensor.reset();
    return tensor;
  }

  template <class Value>
  std::optional<Value> optional() {
    Slot* slot = as<Slot*>(*argument_++);
    if (slot == nullptr) return std::nullopt;
    const auto value = as<Value>(*slot);
    if (libtorch().delete_slot != nullptr) {
      libtorch().delete_slot(slot);
    } else {
      delete slot;
    }
    return value;
  }

  void give(Tensor result) { *result_++ = reinterpret_cast<Slot>(result.release()); }

 private:
  template <class Value>
  static Value as(Slot slot) {
    Value value;
    std::memcpy(&value, &slot, sizeof(Value));
    return value;
  }

  Slot* argument_;
  Slot* result_;
};

}  // namespace flashattn::torch
