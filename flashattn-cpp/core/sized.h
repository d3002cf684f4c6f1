// The ABI's structs that begin with their size, and may be older or newer than this library.
#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "common/error.h"
#include "common/portability.h"

namespace flashattn {

template <class Struct>
void require_sized(const char* name, const Struct* given) {
  constexpr uint64_t kLargest = 4096;
  FA_REQUIRE(given != nullptr, "%s is NULL", name);
  FA_REQUIRE(given->size > sizeof given->size && given->size <= kLargest &&
                 given->size % alignof(Struct) == 0,
             "%s has size %" PRIu64 "; expected the struct's sizeof, %zu in this release", name,
             given->size, sizeof(Struct));
}

// Members that the caller does not know read as zero; those that we do not know must be zero.
template <class Struct>
Struct read_sized(const char* name, const Struct* given) {
  require_sized(name, given);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const size_t known = lesser<size_t>(given->size, sizeof(Struct));
  FA_REQUIRE(std::all_of(bytes + known, bytes + given->size, [](auto byte) { return byte == 0; }),
             "%s sets a member that this release of the library does not have", name);
  Struct value{};
  std::memcpy(&value, bytes, known);
  return value;
}

template <class Struct>
void write_sized(const char* name, Struct* target, Struct value) {
  require_sized(name, target);
  value.size = target->size;
  std::memcpy(target, &value, lesser<size_t>(value.size, sizeof value));
}

}  // namespace flashattn
