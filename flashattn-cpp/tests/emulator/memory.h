// Device and pinned memory. Both lie in one reserved range, so that an address finds its allocation
// in one step.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashattn::emulator::memory {

// Enough for offsets that need more than 32 bits. Only what is touched takes the host's memory.
inline constexpr size_t kDeviceBytes = size_t{8} << 30;
inline constexpr int kPinned = -1;  // in place of a device

inline constexpr size_t kRangeBytes = size_t{64} << 30;
inline constexpr size_t kGranuleBytes = size_t{1} << 16;

// An allocation starts a granule, and a free one follows it.
struct Granule {
  uintptr_t end;  // of its allocation, or 0
  int device;
};

inline uintptr_t range;
inline Granule granules[kRangeBytes / kGranuleBytes];

// Null unless one allocation holds all of the bytes.
inline const Granule* find(uintptr_t address, size_t bytes) {
  if (address - range >= kRangeBytes) return nullptr;
  const Granule& granule = granules[(address - range) / kGranuleBytes];
  return address < granule.end && bytes <= granule.end - address ? &granule : nullptr;
}

inline const Granule* find(const void* address, size_t bytes = 1) {
  return find(reinterpret_cast<uintptr_t>(address), bytes);
}

// Fills the first 64 MiB with NaN. Both throw Failure.
void* allocate(int device, size_t bytes);
void release(void* address);

size_t available(int device);

}  // namespace flashattn::emulator::memory
