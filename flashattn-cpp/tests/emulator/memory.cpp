#include "tests/emulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "common/portability.h"
#include "tests/emulator/failure.h"

namespace flashattn::emulator::memory {
namespace {

constexpr size_t kGranules = kRangeBytes / kGranuleBytes;
constexpr size_t kPoisonedBytes = size_t{64} << 20;

struct Heap {
  char* base;
  // The search goes round from here, so that a freed address stays invalid for as long as it can.
  size_t next = 1;
  std::map<void*, size_t> sizes = {};
  std::map<int, size_t> used = {};  // by each device
};

Heap& heap() {
  static auto* const only = [] {
    void* base = mmap(nullptr, kRangeBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(base != MAP_FAILED, hip::kOutOfMemory, "the emulator cannot reserve its addresses");
    range = reinterpret_cast<uintptr_t>(base);
    return new Heap{static_cast<char*>(base)};
  }();
  return *only;
}

// The first of `count` free granules that have a free one on either side.
size_t find_room(size_t count) {
  size_t free = 0;
  for (size_t step = 0; step < 2 * kGranules; ++step) {
    const size_t index = (heap().next - 1 + step) % kGranules;
    free = granules[index].end == 0 && index != 0 ? free + 1 : 0;
    if (free == count + 2) return index - count;
  }
  throw Failure{hip::kOutOfMemory, "the emulator is out of addresses"};
}

}  // namespace

void* allocate(int device, size_t bytes) {
  if (bytes == 0) return nullptr;
  require(bytes <= available(device), hip::kOutOfMemory, "out of memory");
  const size_t count = ceil_div(bytes, kGranuleBytes);
  const size_t first = find_room(count);
  char* address = heap().base + first * kGranuleBytes;
  std::fill_n(granules + first, count,
              Granule{reinterpret_cast<uintptr_t>(address) + bytes, device});
  heap().next = first + count + 1;
  heap().sizes[address] = bytes;
  heap().used[device] += bytes;
  return std::memset(address, 0xFF, lesser(bytes, kPoisonedBytes));
}

void release(void* address) {
  if (address == nullptr) return;
  const auto allocation = heap().sizes.extract(address);
  require(!allocation.empty(), hip::kInvalidValue, "no allocation starts at this address");
  const size_t count = ceil_div(allocation.mapped(), kGranuleBytes);
  Granule* first = granules + (static_cast<char*>(address) - heap().base) / kGranuleBytes;
  heap().used[first->device] -= allocation.mapped();
  std::fill_n(first, count, Granule{});
  madvise(address, count * kGranuleBytes, MADV_DONTNEED);
}

size_t available(int device) { return kDeviceBytes - heap().used[device]; }

}  // namespace flashattn::emulator::memory
