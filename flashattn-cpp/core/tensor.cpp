#include "core/tensor.h"

#include <algorithm>
#include <cinttypes>

#include "common/error.h"

namespace flashattn {
namespace {

// Keeps every count of elements or bytes far from overflow.
constexpr int64_t kMaxElements = int64_t{1} << FLASHATTN_MAX_ELEMENTS_LOG2;

Type type_of(const char* name, const flashattn_tensor& t) {
  if (t.type_code == FLASHATTN_TYPE_FLOAT && t.type_bits == 32) return Type::kFp32;
  if (t.type_code == FLASHATTN_TYPE_FLOAT && t.type_bits == 16) return Type::kFp16;
  if (t.type_code == FLASHATTN_TYPE_BFLOAT && t.type_bits == 16) return Type::kBf16;
  if (t.type_code == FLASHATTN_TYPE_INT && t.type_bits == 32) return Type::kInt32;
  if (t.type_code == FLASHATTN_TYPE_BOOL && t.type_bits == 8) return Type::kBool;
  if (t.type_code == FLASHATTN_TYPE_INT && t.type_bits == 8) return Type::kInt8;
  if (t.type_code == FLASHATTN_TYPE_UINT && t.type_bits == 8) return Type::kUint8;
  if (t.type_code == FLASHATTN_TYPE_UINT && t.type_bits == 4) return Type::kUint4x2;
  if (t.type_code == FLASHATTN_TYPE_E4M3 && t.type_bits == 8) return Type::kE4m3;
  if (t.type_code == FLASHATTN_TYPE_E5M2 && t.type_bits == 8) return Type::kE5m2;
  if (t.type_code == FLASHATTN_TYPE_MLA656 && t.type_bits == 8) return Type::kMla656;
  fail(FLASHATTN_INVALID_ARGUMENT,
       "%s has type code %d with %d bits; expected fp32, fp16, bf16, int32, bool, int8, uint8, "
       "uint4x2, e4m3, e5m2 or mla656",
       name, t.type_code, t.type_bits);
}

std::string list_text(int count, const int64_t* values) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += (i > 0 ? ", " : "") + std::to_string(values[i]);
  return text + "]";
}

}  // namespace

void Tensor::check_descriptor() {
  type_ = type_of(name_, *descriptor_);
  FA_REQUIRE(rank() >= 0 && rank() <= FLASHATTN_MAX_RANK, "%s has rank %d; expected 0 to %d", name_,
             rank(), FLASHATTN_MAX_RANK);
  measure();
  if (elements_ == 0) return;
  const auto address = reinterpret_cast<uintptr_t>(data());
  FA_REQUIRE(address != 0, "%s has shape %s but no address", name_, shape_text().c_str());
  FA_REQUIRE(address % bytes_of(type_) == 0,
             "%s starts at %p; expected an address aligned to the %d bytes of %s", name_, data(),
             bytes_of(type_), name_of(type_));
  FA_REQUIRE(span_ <= descriptor_->capacity && span_ <= UINTPTR_MAX - address,
             "%s with shape %s and strides %s leaves its buffer of %" PRIu64 " bytes", name_,
             shape_text().c_str(), list_text(rank(), descriptor_->strides).c_str(),
             descriptor_->capacity);
}

void Tensor::measure() {
  int64_t count = 1;
  int64_t last = 0;
  bool empty = false;
  bool unreachable = false;
  for (int axis = 0; axis < rank(); ++axis) {
    const int64_t extent = size(axis);
    const int64_t step = descriptor_->strides[axis];
    FA_REQUIRE(extent >= 0 && step >= 0, "%s has shape %s and strides %s; expected none negative",
               name_, shape_text().c_str(), list_text(rank(), descriptor_->strides).c_str());
    empty |= extent == 0;
    FA_REQUIRE(!__builtin_mul_overflow(count, greater<int64_t>(extent, 1), &count) &&
                   count <= kMaxElements,
               "%s has shape %s; expected at most 2^56 elements", name_, shape_text().c_str());
    int64_t reach = 0;
    unreachable |= __builtin_mul_overflow(extent - 1, step, &reach) ||
                   __builtin_add_overflow(last, reach, &last) || last > kMaxElements;
  }
  if (empty) return;
  elements_ = count;
  span_ = unreachable ? UINT64_MAX : static_cast<uint64_t>(last + 1) * bytes_of(type_);
}

void Tensor::require_present() const { FA_REQUIRE(*this, "%s is missing", name_); }

void Tensor::require_on(Device expected) const {
  require_present();
  FA_REQUIRE(device() == expected, "%s is on %s; expected the stream's device, %s", name_,
             device().label().c_str(), expected.label().c_str());
}

void Tensor::require_type(Type type, const char* why) const {
  require_present();
  FA_REQUIRE(type_ == type, "%s has type %s; expected %s%s", name_, name_of(type_), name_of(type),
             why);
}

void Tensor::require_floating() const {
  require_present();
  FA_REQUIRE(is_floating(type_), "%s has type %s; expected fp16, bf16 or fp32", name_,
             name_of(type_));
}

void Tensor::require_rank(int expected, const char* axes) const {
  require_present();
  FA_REQUIRE(rank() == expected, "%s has shape %s; expected rank %d: %s", name_,
             shape_text().c_str(), expected, axes);
}

void Tensor::require_shape(int expected_rank, const int64_t* expected, const char* why) const {
  require_present();
  FA_REQUIRE(rank() == expected_rank && std::equal(expected, expected + expected_rank, shape()),
             "%s has shape %s; expected %s, %s", name_, shape_text().c_str(),
             list_text(expected_rank, expected).c_str(), why);
}

void Tensor::require_writable(std::initializer_list<const Tensor*> others) const {
  require_present();
  FA_REQUIRE(!overlaps_itself(),
             "%s has shape %s and strides %s; expected an output whose elements do not overlap",
             name_, shape_text().c_str(), list_text(rank(), descriptor_->strides).c_str());
  require_apart_from(others);
}

void Tensor::require_apart_from(std::initializer_list<const Tensor*> others) const {
  for (const Tensor* other : others) {
    FA_REQUIRE(!*other || other == this || !overlaps(*other),
               "%s overlaps %s; expected an output with memory of its own", name_, other->name_);
  }
}

// Elements are distinct if each axis steps over all that the finer axes cover.
bool Tensor::overlaps_itself() const {
  for (int axis = 0; axis < rank() && elements_ > 0; ++axis) {
    if (size(axis) == 1) continue;
    int64_t covered = 0;
    for (int finer = 0; finer < rank(); ++finer) {
      if (finer != axis && stride(finer) <= stride(axis)) {
        covered += (size(finer) - 1) * stride(finer);
      }
    }
    if (stride(axis) <= covered) return true;
  }
  return false;
}

// Modulo `period`, every byte of the tensor lies within this many bytes of the first.
uint64_t Tensor::footprint_modulo(uint64_t period) const {
  uint64_t footprint = bytes_of(type_);
  for (int axis = 0; axis < rank(); ++axis) {
    footprint += (size(axis) - 1) * (stride(axis) * bytes_of(type_) % period);
  }
  return footprint;
}

// False only where disjointness is certain: apart, or interleaved as slices of one buffer are.
bool Tensor::overlaps(const Tensor& other) const {
  if (elements_ == 0 || other.elements_ == 0 || device() != other.device()) return false;
  const auto mine = reinterpret_cast<uintptr_t>(data());
  const auto theirs = reinterpret_cast<uintptr_t>(other.data());
  if (mine + span_ <= theirs || theirs + other.span_ <= mine) return false;
  for (const Tensor* source : {this, &other}) {
    for (int axis = 0; axis < source->rank(); ++axis) {
      const uint64_t period = source->stride(axis) * bytes_of(source->type_);
      if (period == 0) continue;
      const uint64_t gap = (theirs % period + period - mine % period) % period;
      if (footprint_modulo(period) <= gap && gap + other.footprint_modulo(period) <= period) {
        return false;
      }
    }
  }
  return true;
}

Rows Tensor::rows(bool has_batch) const {
  if (!*this) return {};
  const int token = has_batch ? 1 : 0;
  return {data(),
          type_,
          has_batch ? stride(0) : 0,
          stride(token),
          stride(token + 1),
          token + 2 < rank() ? stride(token + 2) : 0};
}

std::string Tensor::shape_text() const { return list_text(rank(), shape()); }

}  // namespace flashattn
