#include "tests/emulator/lds.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/emulator/grid.h"
#include "tests/emulator/image.h"

namespace flashattn::emulator {
namespace {

constexpr int kPoison = 0xFF;  // NaN in every floating-point type, and -1
constexpr int kAllWaves = 0xFF;

// The dynamic LDS is its middle, so that an access far off still finds no variable.
constexpr size_t kMargin = size_t{4} * lds::kBytes;
alignas(64) __attribute__((section("flashattn_lds"))) unsigned char lds_gap_dynamic[2 * kMargin];

struct Variable {
  size_t offset;
  size_t bytes;

  bool holds(size_t first, size_t count) const {
    return first >= offset && first + count <= offset + bytes;
  }
};

struct Variables {
  std::vector<Variable> all;
  std::vector<Variable> in_use;  // those that the kernel has touched so far
};

size_t offset_of(const void* address) {
  // NOLINTNEXTLINE(clang-analyzer-security.PointerSub): it marks the start of the whole section
  return static_cast<const unsigned char*>(address) - __start_flashattn_lds;
}

Variables& variables() {
  static auto* const found = [] {
    const size_t bytes = offset_of(__stop_flashattn_lds);
    for (uint8_t** marks : {&lds::marks.readers, &lds::marks.writers}) {
      *marks = new uint8_t[bytes + 16];
      std::memset(*marks, kAllWaves, bytes + 16);
    }
    auto* list = new Variables;
    for (const Symbol& symbol : own_symbols()) {
      if (offset_of(symbol.address) < bytes && symbol.name.find("lds_gap_") == std::string::npos) {
        list->all.push_back({offset_of(symbol.address), symbol.bytes});
      }
    }
    return list;
  }();
  return *found;
}

void mark(Variable variable, int waves) {
  std::memset(lds::marks.readers + variable.offset, waves, variable.bytes);
  std::memset(lds::marks.writers + variable.offset, waves, variable.bytes);
}

void poison(Variable variable) {
  std::memset(__start_flashattn_lds + variable.offset, kPoison, variable.bytes);
  mark(variable, 0);
}

}  // namespace

unsigned char* dynamic_lds() { return lds_gap_dynamic + kMargin; }

void lds::start_kernel(unsigned dynamic_bytes) {
  std::vector<Variable>& in_use = variables().in_use;
  for (const Variable variable : in_use) mark(variable, kAllWaves);
  in_use.assign({{offset_of(dynamic_lds()), dynamic_bytes}});
}

void lds::start_block() {
  for (const Variable variable : variables().in_use) poison(variable);
}

void lds::pass_barrier() {
  for (const Variable variable : variables().in_use) mark(variable, 0);
}

void lds::access(size_t offset, size_t bytes, bool write) {
  const char* verb = write ? "writes" : "reads";
  Variables& list = variables();
  const auto holds = [&](Variable variable) { return variable.holds(offset, bytes); };
  if (std::none_of(list.in_use.begin(), list.in_use.end(), holds)) {
    const auto fresh = std::find_if(list.all.begin(), list.all.end(), holds);
    if (fresh == list.all.end()) {
      stop(hip::kIllegalAddress, "the kernel %s %zu bytes of LDS out of bounds", verb, bytes);
    }
    list.in_use.push_back(*fresh);
    poison(*fresh);
  }
  const uint8_t* rivals = write ? marks.readers : marks.writers;
  uint8_t* own = write ? marks.writers : marks.readers;
  for (size_t i = offset; i < offset + bytes; ++i) {
    if ((rivals[i] & ~marks.own) != 0) {
      stop(hip::kLaunchFailure, "a barrier is missing: a wave %s LDS that another has %s", verb,
           write ? "read" : "written");
    }
    own[i] |= marks.own;
  }
}

}  // namespace flashattn::emulator
