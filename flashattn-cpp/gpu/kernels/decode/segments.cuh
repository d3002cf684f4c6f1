// The split-KV tile scheduler. The steps (key tiles) of all query tiles are numbered in one range,
// and each slot (common/split.h) takes an equal quota. A segment is what it takes of one tile.
// Every warp finds its own from the lengths, which is faster than a scheduling kernel.
#pragma once

#include "common/indices.h"
#include "common/split.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Which of the options that restrict a sequence's keys a kernel is compiled for.
enum class Keys { kBand, kChunksAndBlocks, kChunksAndIndices };

// A slot's position in the range of all steps.
struct Progress {
  int batch;
  int64_t before;  // the steps before that sequence
  int64_t position;
  int64_t end;
  int64_t quota;  // steps per slot
};

template <Keys kKeys>
class Segments {
 public:
  FA_DEVICE Segments(const Attention& a, const Split& split, int slot, int column, Progress from)
      : a_(a), split_(split), slot_(slot), column_(column), at_(from) {}

  FA_DEVICE Segments(const Attention& a, const Split& split, int slot, int column)
      : Segments(a, split, slot, column, {}) {
    if (split.mode == Split::kFixed) return;
    // A kLanes-way search for the slot's first sequence: each lane adds up per_lane sequences.
    for (int count = a.batch, round = 0; round == 0 || count > 1; ++round) {
      const int per_lane = ceil_div(count, kLanes);
      const int first = at_.batch + lane_index() * per_lane;
      int64_t own = 0;
      int longest = 1;
#pragma unroll 1
      for (int i = 0; i < per_lane; ++i) {
        // Clamped, so that the warp does not diverge.
        const int b = lesser(first + i, at_.batch + count - 1);
        const Cost cost = cost_of(b, read(b));
        own += b == first + i ? cost.total() : 0;
        longest = greater(longest, cost.tiles > 0 ? cost.steps : 1);
      }
      const int64_t through = at_.before + prefix_sum(own);
      if (round == 0) {
        const int64_t total = shuffle(through, kLanes - 1);
        at_.quota =
            greater<int64_t>(quotient(total + split.slots - 1, split.slots), Split::kLeastSteps);
        if (split.slack_steps > 0) avoid_cuts(total, max_of_lanes(longest));
        at_.position = slot * at_.quota;
        at_.end = lesser(at_.position + at_.quota, total);
        if (at_.position >= at_.end) return;
      }
      const int lane = lesser(count_ones(ballot(through <= at_.position)), kLanes - 1);
      at_.before = shuffle(through - own, lane);
      at_.batch += lane * per_lane;
      count = lesser(per_lane, count - lane * per_lane);
    }
  }

  FA_DEVICE bool next(Segment& segment) {
    return split_.mode == Split::kFixed ? next_fixed(segment) : next_even(segment);
  }

  FA_DEVICE Progress progress() const { return at_; }

  // The estimated steps of the last segment's whole tile.
  FA_DEVICE int tile_steps() const { return tile_steps_; }

 private:
  // x / divisor for x >= 0, by a few underestimates. The compiler's 64-bit division is a long
  // subroutine, which raises the whole kernel's register count.
  FA_DEVICE static int64_t quotient(int64_t x, int64_t divisor) {
    if ((x | divisor) >> 32 == 0) return static_cast<uint32_t>(x) / static_cast<uint32_t>(divisor);
    const float reciprocal = fast_divide(0.999999F, static_cast<float>(divisor));
    int64_t whole = 0;
#pragma unroll 1
    while (x >= divisor) {
      const auto part = greater<int64_t>(static_cast<float>(x) * reciprocal, 1);
      whole += part;
      x -= part * divisor;
    }
    return whole;
  }

  // If all tiles seem equally long, rounds the quota up to whole tiles, by at most slack_steps.
  FA_DEVICE void avoid_cuts(int64_t total, int longest) {
    const int64_t whole = quotient(at_.quota + longest - 1, longest) * longest;
    if (whole - at_.quota <= split_.slack_steps && quotient(total, longest) * longest == total)
      at_.quota = whole;
  }

  // With block lists, assumes that each of a sequence's tiles keeps as many blocks as its last. A
  // block mask is not counted: every worker would have to read all of it.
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
    // It is 0 already; saying so lets the compiler drop the code for chunks.
    if (kKeys == Keys::kBand) sequence.chunk = 0;
    return kKeys == Keys::kChunksAndIndices && a_.indices ? as_listed(a_, sequence) : sequence;
  }

  // The compiler cannot tell that loads through generic pointers are warp-uniform.
  FA_DEVICE Sequence read_in_all_lanes(int b) const {
    const Sequence s = read(b);
    return {uniform(s.q_start),
            uniform(s.q_len),
            uniform(s.k_start),
            uniform(s.k_len),
            uniform(s.band_begin),
            uniform(s.band_end),
            s.chunk,
            s.end_position};
  }

  FA_DEVICE bool next_even(Segment& segment) {
    while (at_.position < at_.end && at_.batch < a_.batch) {
      const Sequence sequence = read_in_all_lanes(at_.batch);
      const Cost cost = cost_of(at_.batch, sequence);
      if (at_.position >= at_.before + cost.total()) {
        at_.before += cost.total();
        ++at_.batch;
        continue;
      }
      const int tile =
          cost.tiles == 1 ? 0 : static_cast<int>(quotient(at_.position - at_.before, cost.steps));
      const int64_t start = at_.before + int64_t{tile} * cost.steps;
      const int done = static_cast<int>(at_.position - start);
      at_.position = start + cost.steps;
      tile_steps_ = cost.steps - Cost::kSpareSteps;
      // Skip a tile of which only spare steps are left, or which went whole to an earlier slot.
      if (done > 0 && (split_.mode == Split::kWhole || done >= tile_steps_)) continue;
      const int64_t end =
          split_.mode == Split::kWhole ? at_.position : lesser(at_.position, at_.end);
      const Range steps{done, static_cast<int>(end - start)};
      segment = {at_.batch, sequence, tile, steps, parts_around(steps)};
      return true;
    }
    return false;
  }

  // The slots that split the tile in which this one takes `steps`.
  FA_DEVICE Parts parts_around(Range steps) const {
    const auto quota = static_cast<uint32_t>(lesser<int64_t>(at_.quota, kMaxTokens));
    const int before = static_cast<int>(ceil_div<uint32_t>(steps.begin, quota));
    const int after =
        static_cast<int>(ceil_div<uint32_t>(greater(tile_steps_ - steps.end, 0), quota));
    return {slot_ - before, before + 1 + lesser(after, split_.slots - 1 - slot_)};
  }

  FA_DEVICE bool next_fixed(Segment& segment) {
    if (at_.position++ > 0) return false;
    const int most_parts = split_.slots / a_.batch;
    const int b = slot_ / most_parts;
    const int part = slot_ % most_parts;
    const Sequence sequence = read_in_all_lanes(b);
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
  Progress at_;
  int tile_steps_ = 0;
};

}  // namespace flashattn::gpu
