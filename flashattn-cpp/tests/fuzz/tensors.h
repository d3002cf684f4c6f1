// The tensors of one call. Each lies in a heap block that ends with its last element, so that
// AddressSanitizer sees any access beyond it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "flashattn.h"
#include "tests/fuzz/dice.h"

namespace flashattn::fuzz {

using Shape = std::vector<int64_t>;
using Tensor = const flashattn_tensor*;

struct Type {
  int16_t code;
  int16_t bits;

  int bytes() const { return (bits + 7) / 8; }
  bool is_integer() const { return code == FLASHATTN_TYPE_INT || code == FLASHATTN_TYPE_UINT; }
  bool operator==(Type other) const { return code == other.code && bits == other.bits; }
};

inline constexpr Type kFp32{FLASHATTN_TYPE_FLOAT, 32};
inline constexpr Type kFp16{FLASHATTN_TYPE_FLOAT, 16};
inline constexpr Type kBf16{FLASHATTN_TYPE_BFLOAT, 16};
inline constexpr Type kInt32{FLASHATTN_TYPE_INT, 32};
inline constexpr Type kBool{FLASHATTN_TYPE_BOOL, 8};
inline constexpr Type kInt8{FLASHATTN_TYPE_INT, 8};
inline constexpr Type kUint8{FLASHATTN_TYPE_UINT, 8};
inline constexpr Type kUint4x2{FLASHATTN_TYPE_UINT, 4};
inline constexpr Type kE4m3{FLASHATTN_TYPE_E4M3, 8};
inline constexpr Type kE5m2{FLASHATTN_TYPE_E5M2, 8};
inline constexpr Type kMla656{FLASHATTN_TYPE_MLA656, 8};

Type any_floating(Dice& dice);
Type any_eight_bit(Dice& dice);
Type any_quantised(Dice& dice);
Type any_type(Dice& dice);

// A shape with more axes after its own.
Shape operator+(Shape shape, const Shape& more);

// A shape with 1 on some of its axes.
Shape thinned(Dice& dice, Shape shape);

class Tensors {
 public:
  // If `spoils`, ints() may hold other numbers than it is given.
  Tensors(Dice& dice, bool spoils) : dice_(dice), spoils_(spoils) {}

  // These have random strides and contents. Only inputs may be broadcast.
  flashattn_tensor* input(Type type, const Shape& shape) { return make(type, shape, false, true); }
  flashattn_tensor* output(Type type, const Shape& shape) { return make(type, shape, true, false); }
  flashattn_tensor* ints(const Shape& shape, const Shape& values);

  // A packed input that write(tensor) fills. If ints() may be spoilt, so may its words.
  flashattn_tensor* opaque(int64_t bytes, const std::function<void(Tensor)>& write);

  // Another descriptor of a tensor's elements from `first` on, along one axis.
  flashattn_tensor* slice(Tensor whole, int axis, int64_t first, int64_t size);

  std::deque<flashattn_tensor>& descriptors() { return descriptors_; }
  bool are_spoilt() const { return spoilt_; }
  // For a call to which NaN and the infinities are bad data.
  void spoil_by_any_bits() { spoilt_ |= has_any_bits_; }

  // Whether memory is as it was made.
  bool inputs_are_intact() const;
  bool all_are_intact() const;

 private:
  struct Block {
    std::unique_ptr<unsigned char[]> bytes;
    std::vector<unsigned char> original;
    bool is_output;

    bool is_intact() const;
  };

  flashattn_tensor* make(Type type, const Shape& shape, bool is_output, bool may_broadcast);
  void choose_strides(flashattn_tensor& t, bool may_broadcast);
  int32_t bad_number(const Shape& values);

  Dice& dice_;
  bool spoils_;
  bool spoilt_ = false;
  bool has_any_bits_ = false;  // in a floating type
  std::deque<flashattn_tensor> descriptors_;
  std::deque<Block> blocks_;
};

}  // namespace flashattn::fuzz
