// Copies between strided tensors, a run of the last axis at a time.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// In elements: one task, and one conversion.
constexpr int64_t kTask = 1 << 17;
constexpr int kBuffer = 1024;

void copy_run(const Kernels& simd, const Copy& copy, Copy::Offsets at, int64_t count) {
  const int64_t to_stride = copy.to_strides[copy.rank - 1];
  const int64_t from_stride = copy.from_strides[copy.rank - 1];
  const auto to = [&](int64_t i) {
    return static_cast<char*>(copy.to) + (at.to + i * to_stride) * bytes_of(copy.to_type);
  };
  const auto from = [&](int64_t i) {
    return static_cast<const char*>(copy.from) +
           (at.from + i * from_stride) * bytes_of(copy.from_type);
  };

  if (copy.to_type != copy.from_type) {
    alignas(64) float buffer[kBuffer];
    for (int64_t i = 0; i < count; i += kBuffer) {
      const auto part = static_cast<int>(lesser<int64_t>(kBuffer, count - i));
      simd.read({const_cast<char*>(from(i)), copy.from_type, from_stride, part}, buffer);
      simd.write({to(i), copy.to_type, to_stride, part}, buffer);
    }
  } else if (copy.from != nullptr && to_stride == 1 && from_stride == 1) {
    std::memmove(to(0), from(0), static_cast<size_t>(count * bytes_of(copy.to_type)));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      copy.copy_element({at.to + i * to_stride, at.from + i * from_stride});
    }
  }
}

}  // namespace

void copy(const Queue& /*queue*/, const Copy& copy) {
  const Kernels& simd = kernels();
  const int64_t row = copy.shape[copy.rank - 1];
  Tickets tickets;
  const auto seats = static_cast<int>(clamped<int64_t>(copy.elements / kTask, 1, threads()));
  run_together(seats, [&](int /*seat*/) {
    for (int64_t i = tickets.draw(kTask); i < copy.elements; i = tickets.draw(kTask)) {
      const int64_t end = lesser(i + kTask, copy.elements);
      while (i < end) {
        const int64_t count = lesser(row - i % row, end - i);
        copy_run(simd, copy, copy.offsets(i), count);
        i += count;
      }
    }
  });
}

}  // namespace flashattn::cpu
