// A piece of a row that a team keeps in shared memory.
#pragma once

#include "gpu/kernels/softmax/numbers.cuh"
#include "gpu/kernels/softmax/team.cuh"

namespace flashattn::gpu::online {

// A piece's aligned chunks take the first slots. Its loose numbers follow: those after the last
// chunk, and then those before the first. Without stride 1, all are loose.
template <Type kType>
class Stash {
 public:
  using Number = Element<kType>;

  FA_DEVICE Stash(Number* slots, const Team& team) : slots_(slots), team_(team) {}

  // Each member waits for its own share only.
  FA_DEVICE void fill(const Number* from, int64_t stride, int count) {
    layout_ = Layout::of(from, stride, count);
    for_each_chunk(layout_.chunked, [&](int slot) {
      copy_async<kChunkBytes>(slots_ + slot, from + layout_.head + slot, true);
    });
    commit_copies();
    for_each_loose(layout_.chunked, count,
                   [&](int slot) { slots_[slot] = from[layout_.column(slot) * stride]; });
    await_copies<0>();
  }

  // Replaces a piece that others may still be reading, and waits for all of the new one.
  FA_DEVICE void refill(const Number* from, int64_t stride, int count) {
    team_.sync();
    fill(from, stride, count);
    team_.sync();
  }

  // Calls `visit` with the Numbers of this member's share.
  template <class Visit>
  FA_DEVICE void read(const Visit& visit) const {
    for_each_chunk(layout_.chunked, [&](int slot) { visit(Chunk::load(slots_ + slot)); });
    for_each_loose(layout_.chunked, layout_.count,
                   [&](int slot) { visit(Single::load(slots_ + slot)); });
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
    for_each_chunk(chunked, [&](int slot) { put(Chunk::load(slots_ + slot), chunks + slot); });
    for_each_loose(chunked, layout_.count, [&](int slot) {
      put(Single::load(slots_ + slot), to + layout_.column(slot) * stride);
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

    FA_DEVICE int column(int slot) const { return slot + head - (slot + head < count ? 0 : count); }
  };

  // Both call `action` with this member's share of some slots.
  template <class Action>
  FA_DEVICE void for_each_chunk(int end, const Action& action) const {
    const int step = team_.size * Chunk::kSize;
    int slot = team_.member * Chunk::kSize;
#pragma unroll 1
    for (; slot + step < end; slot += 2 * step) {
      action(slot);
      action(slot + step);
    }
    if (slot < end) action(slot);
  }

  template <class Action>
  FA_DEVICE void for_each_loose(int begin, int end, const Action& action) const {
#pragma unroll 1
    for (int slot = begin + team_.member; slot < end; slot += team_.size) action(slot);
  }

  FA_DEVICE void clear(Number* to, int64_t stride, int count) const {
    const Layout zeros = Layout::of(to, stride, count);
    for_each_chunk(zeros.chunked, [&](int slot) { Chunk{}.store(to + zeros.head + slot); });
    for_each_loose(zeros.chunked, count, [&](int slot) { to[zeros.column(slot) * stride] = 0; });
  }

  Number* const slots_;
  const Team team_;
  Layout layout_;
};

}  // namespace flashattn::gpu::online
