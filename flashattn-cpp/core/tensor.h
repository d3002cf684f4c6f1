// Checks of the tensor descriptors that callers pass.
#pragma once

#include <initializer_list>
#include <string>

#include "common/attention.h"
#include "core/devices.h"

namespace flashattn {

// A named argument. If present, its descriptor is well formed and stays within its capacity.
class Tensor {
 public:
  // `descriptor` is null for an absent tensor.
  Tensor(const char* name, const flashattn_tensor* descriptor)
      : name_(name), descriptor_(descriptor) {
    if (descriptor != nullptr) check_descriptor();
  }

  explicit operator bool() const { return descriptor_ != nullptr; }
  const char* name() const { return name_; }
  void* data() const { return descriptor_->data; }
  Type type() const { return type_; }
  Device device() const { return {descriptor_->device_type, descriptor_->device_id}; }
  int rank() const { return descriptor_->rank; }
  const int64_t* shape() const { return descriptor_->shape; }
  int64_t elements() const { return elements_; }
  // A negative axis counts from the end.
  int64_t size(int axis) const { return descriptor_->shape[index_of(axis)]; }
  // 0 for an axis that is never stepped along.
  int64_t stride(int axis) const {
    return elements_ > 0 && size(axis) > 1 ? descriptor_->strides[index_of(axis)] : 0;
  }

  // Each of these throws unless the tensor is present and as described.
  void require_present() const;
  void require_on(Device device) const;
  void require_type(Type type, const char* why = "") const;
  void require_floating() const;
  void require_rank(int rank, const char* axes) const;
  void require_shape(int rank, const int64_t* shape, const char* why) const;
  // No element may overlap another, or a tensor of `others`.
  void require_writable(std::initializer_list<const Tensor*> others) const;
  // This output must not overlap `others`, which may include it.
  void require_apart_from(std::initializer_list<const Tensor*> others) const;

  // The tensor as [batch,] token, head [, channel]; all zero if absent.
  Rows rows(bool has_batch) const;
  // These have no address if the tensor is absent or empty. A vector serves as every row of a
  // matrix.
  template <class T>
  Strided<T> vector() const {
    if (elements_ == 0) return {};
    return {static_cast<T*>(data()), stride(0)};
  }
  template <class T>
  Matrix<T> matrix() const {
    if (elements_ == 0) return {};
    return {static_cast<T*>(data()), rank() > 1 ? stride(0) : 0, stride(rank() - 1)};
  }
  // Such as "[2, 300, 8, 64]".
  std::string shape_text() const;

 private:
  int index_of(int axis) const { return axis < 0 ? axis + rank() : axis; }

  void check_descriptor();
  void measure();
  bool overlaps_itself() const;
  bool overlaps(const Tensor& other) const;
  uint64_t footprint_modulo(uint64_t period) const;

  const char* name_;
  const flashattn_tensor* descriptor_;
  Type type_ = Type::kFp32;
  int64_t elements_ = 0;
  uint64_t span_ = 0;  // the bytes from the first element to the end of the last
};

}  // namespace flashattn
