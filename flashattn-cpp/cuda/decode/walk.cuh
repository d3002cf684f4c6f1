// The order in which a worker meets its keys. A step is named by its first key, counted from the
// sequence's first, and one at or past keys().end stands for the end.
#pragma once

#include "cuda/decode/loader.cuh"

namespace flashattn::cuda {

// All keys of a range.
template <class Config>
class StraightWalk {
 public:
  FA_DEVICE explicit StraightWalk(Range keys) : keys_(keys) {}

  FA_DEVICE Range keys() const { return keys_; }
  FA_DEVICE void start(Loader<Config>&) const {}
  FA_DEVICE void load(Loader<Config>& loader, int stage) const { loader.load(stage); }
  FA_DEVICE int first() const { return keys_.begin; }
  FA_DEVICE int after(int key, int /*stage*/) const { return key + Config::kStepKeys; }

 private:
  Range keys_;
};

// The keys of the blocks that a tile keeps, which are the same for all its rows; in a call without
// blocks, all keys. Every step has a key within keys().
template <class Config>
class KeptWalk {
 public:
  // The segment's steps are some of `estimate`, and it takes as large a share of the true ones.
  FA_DEVICE KeptWalk(const Attention& a, const Split& split, const Segment& s, const TileRows& rows,
                     int estimate)
      : a_(a), k_start_(s.sequence.k_start) {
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
    const auto share = [&](int step) {
      return step >= estimate ? steps : static_cast<int>(int64_t{step} * steps / estimate);
    };
    const int begin = s.steps.begin == 0 ? 0 : share(s.steps.begin);
    steps_left_ = share(s.steps.end) - begin;
    if (steps_left_ <= 0) return;
    skip_blocks(begin / block_steps());
    enter_block(begin % block_steps());
  }

  FA_DEVICE Range keys() const { return keys_; }

  FA_DEVICE void start(Loader<Config>& loader) const { loader.seek(tokens()); }

  FA_DEVICE void load(Loader<Config>& loader, int stage) {
    loader.copy(stage);
    if (lane_index() == stage) staged_ = key_;
    if (key_ < keys_.end) {
      key_ += kStepKeys;
      if (key_ >= run_end_) enter_block(0);
    }
    loader.seek(tokens());
  }

  FA_DEVICE int first() const { return __shfl_sync(kAllLanes, staged_, 0); }
  FA_DEVICE int after(int /*key*/, int stage) const {
    return __shfl_sync(kAllLanes, staged_, stage);
  }

 private:
  static constexpr int kStepKeys = Config::kStepKeys;

  FA_DEVICE int block_steps() const { return a_.kept.keys / kStepKeys; }

  FA_DEVICE KeptRow row() const {
    return {row_, a_.kept.rows.channel_stride, a_.kept.entries, a_.kept.are_lists()};
  }

  // A step of a block may begin before the first key that is seen.
  FA_DEVICE StepTokens tokens() const { return {k_start_ + key_, k_start_ + keys_.begin}; }

  FA_DEVICE void check_order(int batch) const {
    bool in_order = true;
    for (int i = lane_index(); i < row().size; i += kLanes) in_order &= row().is_in_order(i);
    if (!__all_sync(kAllLanes, in_order)) a_.faults->raise(Fault::kBlockLists, batch);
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
    return __reduce_add_sync(kAllLanes, count);
  }

  // Moves to the kept block that has `count` others between here and it.
  FA_DEVICE void skip_blocks(int count) {
    if (row().is_list) {
      next_ += count;
      return;
    }
#pragma unroll 1
    for (; next_ < row().size; next_ += kLanes) {
      const unsigned kept = __ballot_sync(kAllLanes, row().keeps(next_ + lane_index()));
      if (count < __popc(kept)) {
        const int through = __popc(kept << (kLanes - 1 - lane_index()));
        next_ += __popc(__ballot_sync(kAllLanes, through <= count));
        return;
      }
      count -= __popc(kept);
    }
  }

  // Goes on at a step of the next kept block, or at the first after it that has a key to be seen.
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
  const int k_start_;
  Range keys_;
  const void* row_ = nullptr;
  int next_ = 0;        // the entry of the row to look at next
  int steps_left_ = 0;  // after this run
  int key_;             // the step to be loaded next
  int run_end_ = 0;     // where the keys that follow it without a gap end
  int staged_ = 0;      // in lane i, the step that stage i holds
};

}  // namespace flashattn::cuda
