// Loads the tiles of a batch.
#pragma once

#include "gpu/nvidia/regroup/pairs.h"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::regroup {

// A thread block's view of its batch of pairs.
template <int kThreads>
struct Gatherer {
  const Pairs& pairs;
  const Batch batch;
  const Sequence sequence;
  const Range keys;

  FA_DEVICE Gatherer(const Pairs& of, int index)
      : pairs(of),
        batch(of.batches[index]),
        sequence(of.sequence(batch.sequence)),
        keys(of.keys_of(batch, sequence)) {}

  FA_DEVICE Row row_in(int slot) const { return pairs.row_of(batch, sequence, slot); }

  // Starts to load rows of q or d_out, from one of the batch's slots on.
  template <class Target>
  FA_DEVICE void load_queries(Target& tile, const Rows& t, int columns, int slot) const {
    loader_of<kThreads>(tile, thread_index(), columns)
        .gather({0, batch.slots.end - slot}, [&](int i) {
          const Row row = row_in(slot + i);
          return row_of(t, row.b, sequence.q_start + row.query, row.head);
        });
  }

  // Likewise of k or v, from a key on. The tile holds some of `keys`.
  template <class Target>
  FA_DEVICE void load_keys(Target& tile, const Rows& t, int columns, int key) const {
    loader_of<kThreads>(tile, thread_index(), columns)
        .gather({keys.begin - key, keys.end - key}, [&](int i) {
          const Slot slot = pairs.a.pages.slot(batch.sequence, sequence.k_start + key + i);
          return row_of(t, slot.page, slot.token, batch.key_head);
        });
  }
};

// Hides the scores of row r outside `visible`. The fragment's first column is `key`.
template <int kColumns>
FA_DEVICE void hide_keys(Fragment<kColumns>& scores, int r, Range visible, int key) {
  if (__all_sync(kAllLanes, visible.begin <= key && key + kColumns <= visible.end)) return;
  scores.keep_columns(r, {visible.begin - key, visible.end - key});
}

// Rounds eight numbers, and writes them to 16 aligned bytes.
template <Type kType>
FA_DEVICE void store_chunk(uint16_t* to, const float (&x)[8], float factor) {
  const auto pair = [&](int i) { return pack<kType>(x[i] * factor, x[i + 1] * factor); };
  *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace flashattn::gpu::nvidia::regroup
