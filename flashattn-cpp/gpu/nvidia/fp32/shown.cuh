// Which steps of a main loop the mask, the bias and the ranges leave anything of.
#pragma once

#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/scores.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// Some scores of a sequence, whose queries and keys exist.
struct Patch {
  int batch;
  Range heads;
  Range queries;
  Range keys;

  // False only if one of the tables hides it all. The whole warp calls.
  FA_DEVICE bool may_show(const Attention& a) const {
    return (!a.ranges || meets(a.ranges)) &&
           (a.mask.data == nullptr || has_other_than<uint8_t>(a.mask, 0)) &&
           (a.bias.data == nullptr || has_other_than(a.bias, bit_cast<uint32_t>(-kInfinity)));
  }

  // Raises a fault for a query's bad ranges. The threads of the block divide the work.
  FA_DEVICE void check_ranges(const Attention& a) const {
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < heads.size() * queries.size();
         i += static_cast<int>(blockDim.x)) {
      if (a.ranges.row(batch, heads.begin + i / queries.size(), queries.begin + i % queries.size())
              .is_bad()) {
        a.faults->raise(Fault::kRanges, batch);
      }
    }
  }

 private:
  // As much of an axis as differs in a table.
  FA_DEVICE static Range distinct(Range all, int64_t stride) {
    return {all.begin, stride == 0 ? all.begin + 1 : all.end};
  }

  FA_DEVICE bool meets(const KeyRanges& ranges) const {
    bool found = false;
#pragma unroll 1
    for (int head = heads.begin; head < distinct(heads, ranges.begins.head_stride).end; ++head) {
#pragma unroll 1
      for (int query = queries.begin + lane_index(); query < queries.end; query += kLanes) {
        const RangeRow row = ranges.row(batch, head, query);
#pragma unroll 1
        for (int i = 0; i < row.count; ++i) {
          const Range common = overlap(row.at(i), keys);
          found |= common.begin < common.end;
        }
      }
    }
    return any_lane(found);
  }

  template <class Element>
  FA_DEVICE bool has_other_than(const Rows& table, Element hidden) const {
    constexpr int kAtOnce = 16;  // a lane's reads in flight
    const int end = distinct(queries, table.token_stride).end;
#pragma unroll 1
    for (int head = heads.begin; head < distinct(heads, table.head_stride).end; ++head) {
#pragma unroll 1
      for (int key = keys.begin; key < keys.end; key += kLanes) {
        const Element* next = table.row<const Element>(batch, queries.begin, head) +
                              lesser(key + lane_index(), keys.end - 1) * table.channel_stride;
#pragma unroll 1
        for (int query = queries.begin; query < end; query += kAtOnce) {
          bool found = false;
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i, next += table.token_stride) {
            found |= (i < end - query) & (load_if(i < end - query, next) != hidden);
          }
          if (any_lane(found)) return true;
        }
      }
    }
    return false;
  }
};

// In shared memory. A flag stands for a span of steps, which is one step unless they are many.
template <int kColumns>
class ShownSteps {
 public:
  // The first step begins at the column `first`. The whole block calls.
  template <Across kAcross>
  FA_DEVICE void find(const Attention& a, const Patch& whole, int first) {
    const Range columns = kAcross == Across::kKeys ? whole.keys : whole.queries;
    const int shift =
        highest_one(static_cast<uint32_t>(columns.end - 1 - first) / kSpans | kColumns / 2) + 1;
    const int spans = ((columns.end - 1 - first) >> shift) + 1;
    const auto patch_of = [&](int span) {
      Patch patch = whole;
      (kAcross == Across::kKeys ? patch.keys : patch.queries) =
          overlap(columns, {first + (span << shift), first + ((span + 1) << shift)});
      return patch;
    };
    if (threadIdx.x == 0) {
      columns_ = {first, columns.end};
      shift_ = shift;
    }
    // One score settles most spans: the one that a causal mask hides last.
#pragma unroll 1
    for (auto span = static_cast<int>(threadIdx.x); span < spans;
         span += static_cast<int>(blockDim.x)) {
      const Patch patch = patch_of(span);
      is_shown_[span] =
          tables_show(a, patch.batch, patch.heads.begin, patch.queries.end - 1, patch.keys.begin);
    }
    __syncthreads();
#pragma unroll 1
    for (int span = warp_index(); span < spans; span += static_cast<int>(blockDim.x) / kLanes) {
      if (any_lane(is_shown_[span]) || !patch_of(span).may_show(a)) continue;
      sync_warp();
      if (lane_index() == 0) is_shown_[span] = true;
    }
    __syncthreads();
  }

  // The first step from `column` on that may show a score, or else one past the columns.
  FA_DEVICE int from(int column) const {
#pragma unroll 1
    while (column < columns_.end) {
      const int span = (column - columns_.begin) >> shift_;
      if (is_shown_[span]) break;
      column = columns_.begin + ((span + 1) << shift_);
    }
    return column;
  }

 private:
  static constexpr int kSpans = 256;

  Range columns_;
  int shift_;  // log2 of a span's columns
  bool is_shown_[kSpans];
};

}  // namespace flashattn::gpu::nvidia::fp32
