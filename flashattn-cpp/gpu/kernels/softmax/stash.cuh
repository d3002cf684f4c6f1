// A stash holds a piece of a row in shared memory.
#pragma once

#include "gpu/kernels/softmax/numbers.cuh"
#include "gpu/kernels/softmax/team.cuh"

namespace flashattn::gpu::online {

// The piece's aligned 16-byte chunks come first. The "loose" elements follow: those after the last
// chunk, and then those before the first. Without stride 1, all are loose.
template <Type kType>
class Stash {
 public:
  using Number = Element<kType>;

  FA_DEVICE Stash(Number* buffer, const Team& team) : buffer_(buffer), team_(team) {}

  // Each thread waits only for its own copies.
  FA_DEVICE void fill(const Number* from, int64_t stride, int count) {
    layout_ = Layout::of(from, stride, count);
    for_each_chunk(layout_.chunked, [&](int index) {
      copy_async<kChunkBytes>(buffer_ + index, from + layout_.head + index, true);
    });
    commit_copies();
    for_each_loose(layout_.chunked, count,
                   [&](int index) { buffer_[index] = from[layout_.column(index) * stride]; });
    await_copies<0>();
  }

  // Replaces a piece that others may still be reading, and waits for all of the new one.
  FA_DEVICE void refill(const Number* from, int64_t stride, int count) {
    team_.sync();
    fill(from, stride, count);
    team_.sync();
  }

  // Calls `visit` with the Numbers that this thread loaded.
  template <class Visit>
  FA_DEVICE void read(const Visit& visit) const {
    for_each_chunk(layout_.chunked, [&](int index) { visit(Chunk::load(buffer_ + index)); });
    for_each_loose(layout_.chunked, layout_.count,
                   [&](int index) { visit(Single::load(buffer_ + index)); });
  }

  // Writes change(x) for each number x, and then zeros up to `count`. The team has synced since
  // the piece came.
  template <class Change>
  FA_DEVICE void write(Number* to, int64_t stride, int count, const Change& change) const {
    const auto put = [&](auto numbers, Number* place) {
#pragma unroll
      for (float& x : numbers.x) x = change(x);
      numbers.store(place);
    };
    Number* const chunks = to + layout_.head;
    const int chunked = stride == 1 && misalignment(chunks) == 0 ? layout_.chunked : 0;
    for_each_chunk(chunked, [&](int index) { put(Chunk::load(buffer_ + index), chunks + index); });
    for_each_loose(chunked, layout_.count, [&](int index) {
      put(Single::load(buffer_ + index), to + layout_.column(index) * stride);
    });
    if (count > layout_.count) clear(to + layout_.count * stride, stride, count - layout_.count);
  }

 private:
  using Chunk = Numbers<kType>;
  using Single = Numbers<kType, 1>;

  struct Layout {
    int count;
    int head;     // the numbers before the first chunk
    int chunked;  // the numbers in chunks

    FA_DEVICE static Layout of(const Number* first, int64_t stride, int count) {
      if (stride != 1) return {count, 0, 0};
      const int gap = (kChunkBytes - misalignment(first)) % kChunkBytes / bytes_of(kType);
      const int head = lesser(gap, count);
      return {count, head, (count - head) & -Chunk::kSize};
    }

    FA_DEVICE int column(int index) const {
      return index + head - (index + head < count ? 0 : count);
    }
  };

  // Both call `action` with each index that falls to this thread.
  template <class Action>
  FA_DEVICE void for_each_chunk(int end, const Action& action) const {
    const int step = team_.size * Chunk::kSize;
    int index = team_.member * Chunk::kSize;
#pragma unroll 1
    for (; index + step < end; index += 2 * step) {
      action(index);
      action(index + step);
    }
    if (index < end) action(index);
  }

  template <class Action>
  FA_DEVICE void for_each_loose(int begin, int end, const Action& action) const {
#pragma unroll 1
    for (int index = begin + team_.member; index < end; index += team_.size) action(index);
  }

  FA_DEVICE void clear(Number* to, int64_t stride, int count) const {
    const Layout zeros = Layout::of(to, stride, count);
    for_each_chunk(zeros.chunked, [&](int index) { Chunk{}.store(to + zeros.head + index); });
    for_each_loose(zeros.chunked, count, [&](int index) { to[zeros.column(index) * stride] = 0; });
  }

  Number* const buffer_;
  const Team team_;
  Layout layout_;
};

}  // namespace flashattn::gpu::online
