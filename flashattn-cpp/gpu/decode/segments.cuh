// Finds a slot's segments from the lengths as they are when the kernel runs. Every warp does this
// for itself, which is quicker than a kernel to do it first.
#pragma once

#include "common/indices.h"
#include "common/split.h"
#include "gpu/warp.cuh"

namespace flashattn::gpu {

// What a kernel's calls may have, of the things that decide a sequence's keys.
enum class Keys { kBand, kChunksAndBlocks, kChunksAndIndices };

template <Keys kKeys>
class Segments {
 public:
  FA_DEVICE Segments(const Attention& a, const Split& split, int slot, int column)
      : a_(a), split_(split), slot_(slot), column_(column) {
    if (split.mode == Split::kFixed) return;
    // Each round gives every lane a strip of the sequences left, and goes on with one strip.
    for (int count = a.batch, round = 0; round == 0 || count > 1; ++round) {
      const int strip = ceil_div(count, kLanes);
      const int first = batch_ + lane_index() * strip;
      int64_t own = 0;
      int longest = 1;
#pragma unroll 1
      for (int b = first; b < lesser(first + strip, batch_ + count); ++b) {
        const Cost cost = cost_of(b, read(b));
        own += cost.total();
        longest = greater(longest, cost.steps);
      }
      const int64_t through = before_ + running_sum(own);
      if (round == 0) {
        const int64_t total = shuffle(through, kLanes - 1);
        quota_ = greater<int64_t>(ceil_div<int64_t>(total, split.slots), Split::kLeastSteps);
        if (split.slack_steps > 0) avoid_cuts(total, max_of_lanes(longest));
        position_ = slot * quota_;
        end_ = lesser(position_ + quota_, total);
        if (position_ >= end_) return;
      }
      const int lane = lesser(count_ones(ballot(through <= position_)), kLanes - 1);
      before_ = shuffle(through - own, lane);
      batch_ += lane * strip;
      count = lesser(strip, count - lane * strip);
    }
  }

  FA_DEVICE bool next(Segment& segment) {
    return split_.mode == Split::kFixed ? next_fixed(segment) : next_even(segment);
  }

  // The steps of keys that the last segment's tile was counted as.
  FA_DEVICE int tile_steps() const { return tile_steps_; }

 private:
  // Where the tiles seem to be equally long, a slot takes whole ones if that is hardly more.
  FA_DEVICE void avoid_cuts(int64_t total, int longest) {
    const auto whole = round_up<int64_t>(quota_, longest);
    if (whole - quota_ <= split_.slack_steps && total % longest == 0) quota_ = whole;
  }

  // With lists, all of a sequence's tiles are taken to keep as many blocks as its last. A mask
  // would take every worker too long to count.
  FA_DEVICE Cost cost_of(int b, const Sequence& s) const {
    Cost cost = split_.cost(s);
    if (kKeys == Keys::kChunksAndBlocks && a_.kept && a_.kept.are_lists() && cost.tiles > 0 &&
        s.k_len > 0) {
      const KeptRow list = a_.kept.row(b, split_.rows(b, s, 0, column_).first_head, s.q_len - 1);
      const int blocks = ceil_div(s.k_len, a_.kept.keys);
      const int keys = lesser(list.entries_before(blocks), blocks) * a_.kept.keys;
      cost.steps = lesser(cost.steps, keys / split_.step_keys + Cost::kSpareSteps);
    }
    return cost;
  }

  FA_DEVICE Sequence read(int b) const {
    Sequence sequence = read_sequence(a_, b);
    // As it is, but this spares every use the code for chunks.
    if (kKeys == Keys::kBand) sequence.chunk = 0;
    return kKeys == Keys::kChunksAndIndices && a_.indices ? as_listed(a_, sequence) : sequence;
  }

  FA_DEVICE bool next_even(Segment& segment) {
    while (position_ < end_ && batch_ < a_.batch) {
      const Sequence sequence = read(batch_);
      const Cost cost = cost_of(batch_, sequence);
      if (position_ >= before_ + cost.total()) {
        before_ += cost.total();
        ++batch_;
        continue;
      }
      const int tile = cost.tiles == 1 ? 0 : static_cast<int>((position_ - before_) / cost.steps);
      const int64_t start = before_ + int64_t{tile} * cost.steps;
      const int done = static_cast<int>(position_ - start);
      position_ = start + cost.steps;
      tile_steps_ = cost.steps - Cost::kSpareSteps;
      segment = {batch_, sequence, tile, {0, cost.steps}, {slot_, 1}};
      if (split_.mode == Split::kWhole) {
        if (done > 0) continue;
      } else if (done > 0 || position_ > end_) {
        // The spare steps need no part of their own.
        const int first_slot = static_cast<int>(start / quota_);
        const int last_slot =
            static_cast<int>(greater(position_ - 1 - Cost::kSpareSteps, start) / quota_);
        if (slot_ > last_slot) continue;
        segment.steps = {done, static_cast<int>(lesser(position_, end_) - start)};
        segment.parts = {first_slot, lesser(last_slot, split_.slots - 1) - first_slot + 1};
      }
      return true;
    }
    return false;
  }

  FA_DEVICE bool next_fixed(Segment& segment) {
    if (position_++ > 0) return false;
    const int most_parts = split_.slots / a_.batch;
    const int b = slot_ / most_parts;
    const int part = slot_ % most_parts;
    const Sequence sequence = read(b);
    const Cost cost = cost_of(b, sequence);
    tile_steps_ = cost.steps - Cost::kSpareSteps;
    const int parts = Split::fixed_parts(tile_steps_ * split_.step_keys);
    const int each = ceil_div(tile_steps_, parts);
    segment = {b, sequence, 0, {part * each, (part + 1) * each}, {slot_ - part, parts}};
    return cost.tiles > 0 && part < parts;
  }

  const Attention& a_;
  const Split& split_;
  const int slot_;
  const int column_;
  int tile_steps_ = 0;
  // Steps are numbered through all tiles of all sequences.
  int batch_ = 0;
  int64_t before_ = 0;  // the steps before sequence batch_
  int64_t position_ = 0;
  int64_t end_ = 0;
  int64_t quota_ = 0;
};

}  // namespace flashattn::gpu
