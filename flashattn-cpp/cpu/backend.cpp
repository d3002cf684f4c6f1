// The CPU's queues and memory.
#include "cpu/backend.h"

#include <cstddef>
#include <new>

#include "cpu/operations.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace flashattn::cpu {
namespace {

constexpr std::align_val_t kAlignment{256};
// Beyond any address space, but so far below 2^64 that an allocator's rounding cannot wrap.
constexpr uint64_t kMaxBytes = PTRDIFF_MAX / 2;

void open(Queue& queue) { queue.faults = new Faults{}; }

void close(Queue& queue) {
  delete queue.faults;
  queue.faults = nullptr;
}

// CPU calls are synchronous.
void wait(const Queue& /*queue*/) {}

// One head's rows are spread over the whole tensor, so with small pages most of them miss the TLB.
void prefer_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] uint64_t bytes) {
#ifdef __linux__
  constexpr uint64_t kHugePage = uint64_t{2} << 20;
  const uint64_t skipped = -reinterpret_cast<uintptr_t>(address) % kHugePage;
  if (bytes < skipped + kHugePage) return;
  (void)madvise(static_cast<char*>(address) + skipped, (bytes - skipped) / kHugePage * kHugePage,
                MADV_HUGEPAGE);
#endif
}

void allocate(const Queue& /*queue*/, uint64_t bytes, void*& address) {
  address = nullptr;
  if (bytes == 0) return;
  if (bytes <= kMaxBytes) address = ::operator new(bytes, kAlignment, std::nothrow);
  if (address == nullptr) {
    fail(FLASHATTN_OUT_OF_MEMORY, "out of memory: cannot allocate %llu bytes on the CPU",
         static_cast<unsigned long long>(bytes));
  }
  prefer_huge_pages(address, bytes);
}

void release(const Queue& /*queue*/, void* address) { ::operator delete(address, kAlignment); }

void check_memory(const Queue& /*queue*/, const void* address, uint64_t bytes) {
  FA_REQUIRE(address != nullptr || bytes == 0, "address is null; expected that of %llu bytes",
             static_cast<unsigned long long>(bytes));
  FA_REQUIRE(bytes <= UINTPTR_MAX - reinterpret_cast<uintptr_t>(address),
             "address %p with %llu bytes wraps around; expected a range inside the address space",
             address, static_cast<unsigned long long>(bytes));
}

Backend make_backend() {
  Backend table;
  table.open.bind<open>();
  table.close.bind<close>();
  table.wait.bind<wait>();
  table.allocate.bind<allocate>();
  table.free.bind<release>();
  table.allocate_pinned.bind<allocate>();
  table.free_pinned.bind<release>();
  table.check_memory.bind<check_memory>();
  table.copy.bind<copy>();
  table.plan_attention.bind<plan_attention>();
  table.attention.bind<attention>();
  table.measure_tables.bind<measure_tables>();
  table.prepare_tables.bind<prepare_tables>();
  table.blank_padding.bind<blank_padding>();
  table.plan_backward.bind<plan_backward>();
  table.backward.bind<backward>();
  table.append.bind<append>();
  table.summarize.bind<summarize>();
  table.plan_select.bind<plan_select>();
  table.select.bind<select>();
  table.plan_quantize.bind<plan_quantize>();
  table.quantize.bind<quantize>();
  table.plan_softmax.bind<plan_softmax>();
  table.softmax.bind<softmax>();
  table.plan_softmax_matmul.bind<plan_softmax_matmul>();
  table.softmax_matmul.bind<softmax_matmul>();
  table.plan_merge.bind<plan_merge>();
  table.merge.bind<merge>();
  return table;
}

}  // namespace

const Backend& backend() {
  static const Backend table = make_backend();
  return table;
}

}  // namespace flashattn::cpu
