// Decoding's tile scheduler. The plain kernel speculates: it finds the first segment from a guess
// at the lengths while the previous kernel still runs, and starts over if the guess was wrong.
#pragma once

#include "gpu/kernels/decode/segments.cuh"
#include "gpu/nvidia/decode/worker.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

template <class Config, bool kOptions>
class Scheduler {
 public:
  // `index` counts the grid's workers.
  FA_DEVICE Scheduler(const DecodeParams& params, WorkerShared<Config>& shared, int index, int slot,
                      int column)
      : params_(params),
        notes_(params.partials.notes),
        shared_(shared),
        index_(index),
        slot_(slot),
        column_(column),
        guessing_(kAwaitsPredecessor && !kOptions && shared.lengths.has_room_for(params.a)) {
    if (guessing_) {
      shared.lengths.guess(params.a);
    } else {
      await_real_lengths();
    }
  }

  // Returns false after the last segment.
  FA_DEVICE bool next(Segment& segment) {
    for (;; guessing_ = false) {
      Attention seen = params_.a;
      if (guessing_) shared_.lengths.stand_in(seen);
      if (is_first_) progress_ = Search(seen, params_.split, slot_, column_).progress();
      Search search(seen, params_.split, slot_, column_, progress_);
      segment = {};
      if (all_lanes(search.next(segment))) {
        progress_ = search.progress();
        tile_steps_ = search.tile_steps();
        return true;
      }
      if (!guessing_) return false;
      await_real_lengths();
    }
  }

  // The estimated steps of the segment's whole tile.
  FA_DEVICE int tile_steps() const { return tile_steps_; }

  // Loads the worker's queries and first page numbers. Returns false if the guess was wrong.
  FA_DEVICE bool confirm(Worker<Config, kOptions>& worker, const Segment& segment) {
    const bool guessed = guessing_;
    guessing_ = false;
    if (guessed) {
      worker.prefetch(segment.sequence.k_start);
      await_real_lengths();
    }
    worker.fetch();
    if (guessed) shared_.lengths.fetch_real(params_.a);
    drain_copies();
    if (guessed && !shared_.lengths.was_right(params_.a)) return false;
    is_first_ = false;
    return true;
  }

 private:
  using Search = Segments<kOptions ? Keys::kChunksAndBlocks : Keys::kBand>;

  // From here on the worker may write to global memory, and rely on what it reads there.
  FA_DEVICE void await_real_lengths() const {
    await_predecessor();
    if (notes_ != nullptr) notes_[index_].parts.count = 0;
  }

  const DecodeParams& params_;
  MergeNote* const notes_;
  WorkerShared<Config>& shared_;
  const int index_;
  const int slot_;
  const int column_;
  bool guessing_;
  bool is_first_ = true;
  Progress progress_{};
  int tile_steps_ = 0;
};

}  // namespace flashattn::gpu::nvidia
