// Streams a range of keys and values of one head through a warp's own ring of stages.
#pragma once

#include "gpu/kernels/row_offsets.h"
#include "gpu/nvidia/decode/shared.cuh"

namespace flashattn::gpu::nvidia {

struct StepTokens {
  int first;
  int first_wanted;
  bool is_seen = true;  // whether the tables show the lane's key to any query
};

// Lane i looks up the page of each step's i-th key, kStages steps ahead of its copy, which all
// lanes then make. Keys outside the range, on a bad page or seen by no query are not read, and
// arrive as zeros.
template <class Config, bool kOptions>
class Loader {
 public:
  FA_DEVICE Loader(const DecodeParams& params, WorkerShared<Config>& shared, int batch, int head,
                   int end)
      : params_(params),
        a_(params.a),
        shared_(shared),
        batch_(batch),
        head_(head),
        end_(end),
        lane_(lane_index()),
        place_(TilePlace<Tile>::of(shared.stages[0].k, lane_ / kRowLanes, lane_ % kRowLanes)),
        table_(a_.pages.table.data + batch * a_.pages.table.row_stride),
        k_(a_.k, head, a_.head_size, lane_),
        v_(a_.v, head, a_.value_size, lane_) {}

  // Starts the page lookup for the step that `stage` takes next. The copy joins the current
  // cp.async group, and its result is not needed until that group has arrived.
  FA_DEVICE void look_up(int stage, StepTokens step) {
    const int token = step.first + lane_ % Config::kStepKeys;
    const bool wanted = step.first_wanted <= token && token < end_;
    Slot& slot = shared_.slots[stage][lane_];
    if (a_.pages) {
      const int entry = wanted ? token / a_.pages.size : 0;
      slot.token = wanted ? token - entry * a_.pages.size : kUnwanted;
      copy_async<4>(&slot.page, table_ + entry * a_.pages.table.column_stride, wanted);
    } else {
      slot = {batch_, wanted ? token : kUnwanted};
    }
    if (kOptions && wanted && !step.is_seen) slot.token = kUnseen;
  }

  // In one cp.async group: copies the step that was looked up for `stage`, and looks up `next`.
  FA_DEVICE void load(int stage, StepTokens next) {
    const Slot slot = shared_.slots[stage][lane_];
    const bool wanted = slot.token != kUnwanted;
    const bool has_page = wanted & (!a_.pages | a_.pages.exists(slot.page));
    met_bad_page_ |= wanted != has_page;
    const bool exists = has_page & (!kOptions || slot.token != kUnseen);
    if (any_lane(wanted)) {
      // The shuffle avoids a ptxas bug: see stream_target.
      const TilePlace<Tile> place{shuffle(place_.address + stage * kStageBytes, lane_)};
      copy_rows(place, 0, k_, exists ? row_offset(a_.k, slot) : kNoRow);
      copy_rows(place, sizeof(Tile), v_, exists ? row_offset(a_.v, slot) : kNoRow);
      if constexpr (Config::kQuantised) {
        if (params_.k_by_token)
          copy_scale(shared_.k_scales[stage], a_.k_quantisation.scales, slot, exists);
        if (params_.v_by_token)
          copy_scale(shared_.v_scales[stage], a_.v_quantisation.scales, slot, exists);
      }
      look_up(stage, next);
    }
    commit_copies();
  }

  // Each lane prefetches one token's rows into L2. This may run before the predecessor ends, since
  // a stale page number only wastes the prefetch.
  FA_DEVICE void prefetch(int token) const {
    const bool wanted = token < end_;
    Slot slot{batch_, token};
    if (a_.pages && wanted) {
      const int entry = token / a_.pages.size;
      slot = {__ldcg(table_ + entry * a_.pages.table.column_stride), token % a_.pages.size};
    }
    __syncwarp();
    const bool exists = wanted & (!a_.pages | a_.pages.exists(slot.page));
    prefetch_row(k_, row_offset(a_.k, slot), exists);
    prefetch_row(v_, row_offset(a_.v, slot), exists);
  }

  FA_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, met_bad_page_); }

 private:
  using Tile = typename Stage<Config>::Tile;
  static constexpr int kUnwanted = -1;  // these two in place of a token
  static constexpr int kUnseen = -2;
  static constexpr int kStageBytes = sizeof(Stage<Config>);
  static constexpr int kRowLanes = lesser(Tile::kChunks, 8);
  static constexpr int kChunkElements = 16 / bytes_of(Config::kCache);

  // The chunks of each row that this lane copies.
  struct Source {
    const uint4* first;
    int remaining;  // in the row, from `first` on

    FA_DEVICE Source(const Rows& t, int head, int channels, int lane)
        : first(static_cast<const uint4*>(t.data) + head * t.head_stride / kChunkElements +
                lane % kRowLanes),
          remaining(channels / (8 * Config::kPacking) - lane % kRowLanes) {
      asm("" : "+l"(first));  // or the compiler recomputes the sum for each row
    }
  };

  // In chunks of 16 bytes.
  FA_DEVICE static uint32_t row_offset(const Rows& t, Slot slot) {
    return slot.page *
               static_cast<uint32_t>(static_cast<uint64_t>(t.batch_stride) / kChunkElements) +
           slot.token *
               static_cast<uint32_t>(static_cast<uint64_t>(t.token_stride) / kChunkElements);
  }

  FA_DEVICE void copy_rows(TilePlace<Tile> place, int tile, const Source& source,
                           uint32_t own_offset) const {
    const unsigned lane = lane_;
#pragma unroll
    for (int first = 0; first < Config::kStepKeys; first += kLanes / kRowLanes) {
      const uint32_t offset = shuffle(own_offset, first + lane / kRowLanes);
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; chunk += kRowLanes) {
        stream_async(place.after(first, chunk) + tile, source.first + offset + chunk,
                     offset != kNoRow && chunk < source.remaining);
      }
    }
  }

  // Only Hopper has bulk prefetch, and only there do launches overlap.
  FA_DEVICE void prefetch_row([[maybe_unused]] const Source& source,
                              [[maybe_unused]] uint32_t offset,
                              [[maybe_unused]] bool exists) const {
#if __CUDA_ARCH__ >= 900
    const int skipped = lane_ % kRowLanes;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.bulk.prefetch.L2.global [%1], %2; }"
        :
        : "r"(static_cast<int>(exists)), "l"(source.first - skipped + offset),
          "r"(16 * (source.remaining + skipped)));
    __syncwarp();
#endif
  }

  FA_DEVICE void copy_scale(float* to, const Rows& scales, Slot slot, bool exists) const {
    const int64_t at = exists ? scales.offset(slot.page, slot.token, head_) : 0;
    copy_async<4>(to + lane_, static_cast<const float*>(scales.data) + at, exists);
  }

  const DecodeParams& params_;
  const Attention& a_;
  WorkerShared<Config>& shared_;
  const int batch_;
  const int head_;
  const int end_;
  const int lane_;
  const TilePlace<Tile> place_;  // in the first stage
  const int32_t* const table_;   // the sequence's row
  const Source k_, v_;
  bool met_bad_page_ = false;
};

}  // namespace flashattn::gpu::nvidia
