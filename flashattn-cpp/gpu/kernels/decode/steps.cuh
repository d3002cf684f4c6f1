// Iterates over a segment's steps (key tiles). A step is identified by its first key, counted from
// the sequence's start; a key at or past keys().end means the end.
#pragma once

#include "common/split.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Visits only the blocks that the tile keeps, which are the same for all its rows; without blocks,
// all keys. Every step has a key within keys(), but may begin before them. The whole warp makes
// each call.
template <int kStepKeys>
class KeptSteps {
 public:
  // The segment's steps count out of `estimate`; it takes the same fraction of the kept steps.
  FA_DEVICE KeptSteps(const Attention& a, const Split& split, const Segment& s,
                      const TileRows& rows, int estimate)
      : a_(a) {
    if (!a.kept) {
      keys_ = split.keys(s.sequence, s.tile, s.steps);
      key_ = lesser(keys_.begin, keys_.end);
      run_end_ = keys_.end;
      return;
    }
    const Range queries = split.queries(s.sequence, s.tile);
    keys_ = s.sequence.keys_of_any(queries);
    key_ = keys_.end;
    if (s.sequence.q_len > a.most_queries) return;
    row_ = a.kept.row(s.batch, rows.first_head, queries.begin).data;
    if (a.kept.are_lists() && s.steps.begin == 0) check_order(s.batch);
    if (keys_.size() == 0) return;

    const Range blocks{keys_.begin / a.kept.keys, ceil_div(keys_.end, a.kept.keys)};
    const int steps = count_kept(blocks) * block_steps();
    const auto kept_step = [&](int step) {
      return step >= estimate ? steps : static_cast<int>(int64_t{step} * steps / estimate);
    };
    const int begin = s.steps.begin == 0 ? 0 : kept_step(s.steps.begin);
    steps_left_ = kept_step(s.steps.end) - begin;
    if (steps_left_ <= 0) return;
    skip_blocks(begin / block_steps());
    enter_block(begin % block_steps());
  }

  FA_DEVICE Range keys() const { return keys_; }
  FA_DEVICE int key() const { return key_; }

  FA_DEVICE void advance() {
    if (key_ >= keys_.end) return;
    key_ += kStepKeys;
    if (key_ >= run_end_) enter_block(0);
  }

 private:
  FA_DEVICE int block_steps() const { return a_.kept.keys / kStepKeys; }

  FA_DEVICE KeptRow row() const {
    return {row_, a_.kept.rows.channel_stride, a_.kept.entries, a_.kept.are_lists()};
  }

  FA_DEVICE void check_order(int batch) const {
    bool in_order = true;
    for (int i = lane_index(); i < row().size; i += kLanes) in_order &= row().is_in_order(i);
    if (!all_lanes(in_order)) a_.faults->raise(Fault::kBlockLists, batch);
  }

  // Also moves to the first of the blocks.
  FA_DEVICE int count_kept(Range blocks) {
    if (row().is_list) {
      next_ = row().entries_before(blocks.begin);
      return clamped(row().entries_before(blocks.end) - next_, 0, blocks.size());
    }
    next_ = blocks.begin;
    int count = 0;
#pragma unroll 4
    for (int block = next_ + lane_index(); block < blocks.end; block += kLanes) {
      count += row().keeps(block);
    }
    return sum_of_lanes(count);
  }

  // Skips `count` kept blocks, and stops at the next kept one.
  FA_DEVICE void skip_blocks(int count) {
    if (row().is_list) {
      next_ += count;
      return;
    }
#pragma unroll 1
    for (; next_ < row().size; next_ += kLanes) {
      const LaneMask kept = ballot(row().keeps(next_ + lane_index()));
      if (count < count_ones(kept)) {
        const int through = count_ones(kept << (kLanes - 1 - lane_index()));
        next_ += count_ones(ballot(through <= count));
        return;
      }
      count -= count_ones(kept);
    }
  }

  // Moves to `step` of the next kept block, or to the first later step with a visible key.
  FA_DEVICE void enter_block(int step) {
#pragma unroll 1
    for (; steps_left_ > 0; step = 0) {
      skip_blocks(0);
      const uint32_t block = row().is_list ? row().entry(next_) : next_;
      ++next_;
      const int steps = lesser(block_steps() - step, steps_left_);
      steps_left_ -= steps;
      // Only a list that is out of order leads past the keys.
      if (block > static_cast<uint32_t>(keys_.end / a_.kept.keys)) continue;
      const int begin = static_cast<int>(block) * a_.kept.keys + step * kStepKeys;
      key_ = greater(begin, keys_.begin / kStepKeys * kStepKeys);
      run_end_ = lesser(begin + steps * kStepKeys, keys_.end);
      if (key_ < run_end_) return;
    }
    key_ = keys_.end;
  }

  const Attention& a_;
  Range keys_;
  const void* row_ = nullptr;
  int next_ = 0;        // the entry of the row to look at next
  int steps_left_ = 0;  // after this run
  int key_;
  int run_end_ = 0;  // the end of the contiguous keys from key_ on
};

}  // namespace flashattn::gpu
