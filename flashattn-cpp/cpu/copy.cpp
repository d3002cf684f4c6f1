// Copies between strided tensors, a run of the last axis at a time, or in transposed Sheets.
#include <algorithm>
#include <cstring>
#include <functional>

#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// In elements: one task, and one conversion.
constexpr int64_t kTask = 1 << 17;
constexpr int kBuffer = 1024;
// Fewer elements are not worth transposing with vectors.
constexpr int kLeastSheet = 32;

Slice run_at(const void* data, Type type, int64_t offset, int64_t stride, int count) {
  return {static_cast<char*>(const_cast<void*>(data)) + offset * bytes_of(type), type, stride,
          count};
}

void copy_run(const Kernels& simd, const Copy& copy, Copy::Offsets at, int64_t count) {
  const int64_t to_stride = copy.to_strides[copy.rank - 1];
  const int64_t from_stride = copy.from_strides[copy.rank - 1];
  const auto to = [&](int64_t i, int part) {
    return run_at(copy.to, copy.to_type, at.to + i * to_stride, to_stride, part);
  };
  const auto from = [&](int64_t i, int part) {
    return run_at(copy.from, copy.from_type, at.from + i * from_stride, from_stride, part);
  };

  if (copy.adds || copy.to_type != copy.from_type) {
    alignas(64) float buffer[kBuffer];
    alignas(64) float held[kBuffer];
    for (int64_t i = 0; i < count; i += kBuffer) {
      const auto part = static_cast<int>(lesser<int64_t>(kBuffer, count - i));
      simd.read(from(i, part), buffer);
      if (copy.adds) {
        simd.read(to(i, part), held);
        std::transform(buffer, buffer + part, held, buffer, std::plus<>());
      }
      simd.write(to(i, part), buffer);
    }
  } else if (copy.from != nullptr && to_stride == 1 && from_stride == 1) {
    std::memmove(to(0, 0).data, from(0, 0).data,
                 static_cast<size_t>(count * bytes_of(copy.to_type)));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      copy.copy_element({at.to + i * to_stride, at.from + i * from_stride});
    }
  }
}

int seats_for(const Copy& copy) {
  return static_cast<int>(clamped<int64_t>(copy.elements / kTask, 1, threads()));
}

void copy_runs(const Kernels& simd, const Copy& copy) {
  const int64_t row = copy.shape[copy.rank - 1];
  Tickets tickets;
  run_together(seats_for(copy), [&](int /*seat*/) {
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

// The last axis with a stride of 1; -1 if there is none.
int contiguous_axis(const int64_t* strides, int rank) {
  int axis = rank - 1;
  while (axis != 0 && strides[axis] != 1) --axis;
  return strides[axis] == 1 ? axis : -1;
}

struct Sheets {
  Sheet to;
  Sheet from;
};

// The source is contiguous along the axis `read`, and the target along the axis `written`.
void copy_sheets(const Kernels& simd, const Copy& copy, int read, int written) {
  // A copy whose elements are the sheets' corners.
  Copy corners = copy;
  for (const int axis : {read, written}) {
    corners.shape[axis] = ceil_div<int64_t>(copy.shape[axis], kCopySide);
    corners.elements = corners.elements / copy.shape[axis] * corners.shape[axis];
    corners.to_strides[axis] *= kCopySide;
    corners.from_strides[axis] *= kCopySide;
  }
  const auto side = [&](int64_t sheet, int axis) {
    for (int inner = copy.rank - 1; inner > axis; --inner) sheet /= corners.shape[inner];
    const int64_t first = sheet % corners.shape[axis] * kCopySide;
    return static_cast<int>(lesser<int64_t>(kCopySide, copy.shape[axis] - first));
  };
  const auto sheets_at = [&](int64_t sheet) {
    const Copy::Offsets at = corners.offsets(sheet);
    const int columns = side(sheet, read);
    const int rows = side(sheet, written);
    return Sheets{
        {run_at(copy.to, copy.to_type, at.to, 1, rows), copy.to_strides[read], columns},
        {run_at(copy.from, copy.from_type, at.from, 1, columns), copy.from_strides[written], rows}};
  };

  const int64_t step = kTask / ceil_div(copy.elements, corners.elements);
  Tickets tickets;
  run_together(seats_for(copy), [&](int /*seat*/) {
    for (int64_t i = tickets.draw(step); i < corners.elements; i = tickets.draw(step)) {
      Sheets next = sheets_at(i);
      for (int64_t sheet = i; sheet < lesser(i + step, corners.elements); ++sheet) {
        const Sheets now = next;
        next = sheets_at(lesser(sheet + 1, corners.elements - 1));
        simd.copy_transposed(now.to, now.from, next.from);
      }
    }
  });
}

}  // namespace

void copy(const Queue& /*queue*/, const Copy& copy) {
  const int read = contiguous_axis(copy.from_strides, copy.rank);
  const int written = contiguous_axis(copy.to_strides, copy.rank);
  if (!copy.adds && read >= 0 && written >= 0 && read != written &&
      copy.shape[read] * copy.shape[written] >= kLeastSheet) {
    return copy_sheets(kernels(), copy, read, written);
  }
  copy_runs(kernels(), copy);
}

}  // namespace flashattn::cpu
