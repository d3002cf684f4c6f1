// The kernels are compiled to call these before each access to memory, as for AddressSanitizer,
// and instead of what would raise a signal.
#include <cstring>

#include "common/numbers.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/image.h"
#include "tests/emulator/lds.h"
#include "tests/emulator/memory.h"

namespace flashattn::emulator {
namespace {

FA_INLINE size_t lds_offset(uintptr_t address) {
  return address - reinterpret_cast<uintptr_t>(__start_flashattn_lds);
}

FA_INLINE bool is_lds(uintptr_t address) {
  // NOLINTNEXTLINE(clang-analyzer-security.PointerSub): the linker puts both at one section
  return lds_offset(address) < static_cast<size_t>(__stop_flashattn_lds - __start_flashattn_lds);
}

FA_INLINE bool is_own_or_global(uintptr_t address, size_t bytes) {
  if (address - running.stacks < running.stacks_bytes) return true;
  const memory::Granule* granule = memory::find(address, bytes);
  return granule != nullptr &&
         (granule->device == running.device || granule->device == memory::kPinned);
}

__attribute__((noinline)) void check(uintptr_t address, size_t bytes, bool write) {
  spend(1);
  if (bytes == 0) return;
  if (is_lds(address)) return lds::access(lds_offset(address), bytes, write);
  if (is_own_or_global(address, bytes) || (!write && is_in_image(address))) return;
  stop(hip::kIllegalAddress, "the kernel %s %zu bytes at %#zx, outside the device's allocations",
       write ? "writes" : "reads", bytes, address);
}

__attribute__((noinline)) void check_aligned(uintptr_t address, size_t bytes, bool write) {
  if (address % bytes != 0) {
    stop(hip::kIllegalAddress, "the kernel takes %#zx for aligned to %zu bytes", address, bytes);
  }
  check(address, bytes, write);
}

// Marks LDS as lds::access does, if nothing speaks against the access.
template <class Word, int kWords, bool kWrite>
FA_INLINE bool mark_quickly(size_t offset) {
  auto* own = reinterpret_cast<Word*>((kWrite ? lds::marks.writers : lds::marks.readers) + offset);
  auto* rivals =
      reinterpret_cast<Word*>((kWrite ? lds::marks.readers : lds::marks.writers) + offset);
  const auto own_bits = static_cast<Word>(lds::marks.own_bits);
  if (((rivals[0] | rivals[kWords - 1]) & ~own_bits) != 0) return false;
  for (int i = 0; i < kWords; ++i) own[i] |= own_bits;
  return true;
}

// The common cases, without a stack frame.
template <class Word, int kWords, bool kWrite>
FA_INLINE void check_quickly(uintptr_t address) {
  constexpr size_t kBytes = sizeof(Word) * kWords;
  const bool fine = --running.allowance >= 0 && address % kBytes == 0 &&
                    (is_lds(address) ? mark_quickly<Word, kWords, kWrite>(lds_offset(address))
                                     : is_own_or_global(address, kBytes));
  if (!fine) check_aligned(address, kBytes, kWrite);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

#define FA_CHECKS(bytes, Word, words)                                                        \
  void __asan_load##bytes##_noabort(uintptr_t at) { check_quickly<Word, words, false>(at); } \
  void __asan_store##bytes##_noabort(uintptr_t at) { check_quickly<Word, words, true>(at); }
FA_CHECKS(1, uint8_t, 1)
FA_CHECKS(2, uint16_t, 1)
FA_CHECKS(4, uint32_t, 1)
FA_CHECKS(8, uint64_t, 1)
FA_CHECKS(16, uint64_t, 2)

void __asan_loadN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(uintptr_t address, size_t bytes) { check(address, bytes, true); }
void __asan_handle_no_return() {}

void* __asan_memmove(void* to, const void* from, size_t bytes) {
  check(reinterpret_cast<uintptr_t>(from), bytes, false);
  check(reinterpret_cast<uintptr_t>(to), bytes, true);
  return std::memmove(to, from, bytes);
}

void* __asan_memcpy(void* to, const void* from, size_t bytes) {
  return __asan_memmove(to, from, bytes);
}

void* __asan_memset(void* to, int byte, size_t bytes) {
  check(reinterpret_cast<uintptr_t>(to), bytes, true);
  return std::memset(to, byte, bytes);
}

// A GPU would go on, with a meaningless quotient.
void flashattn_divided_by_zero() {
  stop(hip::kLaunchFailure, "the kernel divides an integer by 0");
}

// The compiler's own is ten times slower. The result is in the low 16 bits of a float's register.
float __truncsfbf2(float x) { return bit_cast<float>(uint32_t{to_bf16(x)}); }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace flashattn::emulator
