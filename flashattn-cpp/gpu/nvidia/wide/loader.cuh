// Streams a job's keys and values, through the buffers in shared memory.
#pragma once

#include "gpu/kernels/row_offsets.h"
#include "gpu/nvidia/tile.cuh"
#include "gpu/nvidia/wide/job.cuh"

namespace flashattn::gpu::nvidia {

// What a team's warps exchange: each one's products over its own channels, as its lanes hold them.
template <class Config, bool kHasTeams = Config::kHasTeams>
struct WideExchange {
  float4 products[Config::kLoadingWarps][kWideStepKeys / 8][kLanes];
};

// What scorers leave for the summers, in even and odd steps.
template <class Config>
struct WideExchange<Config, false> {
  uint4 queries[Config::kSlabs][kWideSpareChannels / 16][kLanes];  // each scorer's own
  uint4 weights[2][Config::kSlabs][kLanes];
  // For each quad of lanes: the output's factors before a step, and as one more step after the
  // last.
  Rescale factors[2][Config::kSlabs][kLanes / 4];
};

template <class Config>
struct WideShared : WideExchange<Config> {
  using Buffer = Tile<kWideStepKeys, Config::kHeadSize / Config::kPacking>;

  float scales[kWideBuffers][kWideStepKeys];  // of a quantised cache, if each token has its own
  LatentJob job;
  JobSearch search;
  // Last, since a launch may add more.
  Buffer first_buffers[kWideBuffers];

  FA_DEVICE Buffer& buffer(int n) { return reinterpret_cast<Buffer*>(this + 1)[n - kWideBuffers]; }
};

// A thread copies a part of the same row of each step. The lanes of a row look up one step each,
// for several steps at once. Each load is one cp.async group. Rows past the job's keys, or on a bad
// page, arrive as zeros.
template <class Config>
class WideLoader {
 public:
  FA_DEVICE WideLoader(const WideParams& params, WideShared<Config>& shared)
      : params_(params), a_(params.a), shared_(shared) {}

  // Moves on to the next step, and returns where the thread's row of its values lies.
  FA_DEVICE uint32_t load_keys(int buffer) {
    if (++step_ % kRowLanes == 0) look_up();
    load(buffer, a_.k, a_.head_size, __shfl_sync(kAllLanes, k_offset_, step_, kRowLanes));
    if (Config::kQuantised && params_.k_by_token) load_scales(buffer, a_.k_quantisation.scales);
    commit_copies();
    return __shfl_sync(kAllLanes, v_offset_, step_, kRowLanes);
  }

  // With a quantised cache, they have to be those of the last keys.
  FA_DEVICE void load_values(int buffer, uint32_t offset) const {
    load(buffer, a_.v, a_.value_size, offset);
    if (Config::kQuantised && params_.v_by_token) load_scales(buffer, a_.v_quantisation.scales);
    commit_copies();
  }

 private:
  static constexpr int kRowLanes = Config::kLoadingWarps * kLanes / kWideStepKeys;
  static constexpr int kChunkChannels = 8 * Config::kPacking;
  static constexpr int kChunks = Config::kHeadSize / kChunkChannels;

  FA_DEVICE void look_up() {
    LatentJob& job = shared_.job;
    const unsigned thread = thread_index();
    const int key = job.keys.begin + static_cast<int>((step_ + thread % kRowLanes) * kWideStepKeys +
                                                      thread / kRowLanes);
    bool exists = key < job.keys.end;
    slot_ = exists ? a_.pages.slot(job.rows.batch, job.k_start + key) : Slot{};
    if (a_.pages && exists && !a_.pages.exists(slot_.page)) {
      a_.faults->raise(Fault::kPageTable, job.rows.batch);
      job.good = exists = false;
    }
    head_ = job.rows.first_head / a_.group();
    const auto offset_in = [&](const Rows& t) {
      return exists
                 ? static_cast<uint32_t>(t.offset(slot_.page, slot_.token, head_) / kChunkChannels)
                 : kNoRow;
    };
    k_offset_ = offset_in(a_.k);
    v_offset_ = offset_in(a_.v);
    __syncwarp();
  }

  FA_DEVICE void load(int buffer, const Rows& t, int channels, uint32_t offset) const {
    const unsigned thread = thread_index();
    const unsigned first = thread % kRowLanes;
    const uint4* const from = static_cast<const uint4*>(t.data) + first + offset;
    const int remaining =
        offset != kNoRow ? channels - kChunkChannels * static_cast<int>(first) : 0;
    cute::uint128_t* const to = &shared_.buffer(buffer).at(thread / kRowLanes, first);
#pragma unroll
    for (int c = 0; c < kChunks; c += kRowLanes) {
      if (c + kRowLanes <= kChunks || first + c < kChunks)
        copy_async<16>(to + c, from + c, c * kChunkChannels < remaining);
    }
  }

  // By the lanes that have looked this step up.
  FA_DEVICE void load_scales(int buffer, const Rows& scales) const {
    const unsigned thread = thread_index();
    if (thread % kRowLanes == step_ % kRowLanes) {
      copy_async<4>(&shared_.scales[buffer][thread / kRowLanes],
                    scales.row<float>(slot_.page, slot_.token, head_), k_offset_ != kNoRow);
    }
    __syncwarp();
  }

  const WideParams& params_;
  const Attention& a_;
  WideShared<Config>& shared_;
  unsigned step_ = ~0U;  // of the last keys
  // Of the row that the lane has looked up. Offsets count chunks of 16 bytes.
  Slot slot_;
  int head_;
  uint32_t k_offset_;
  uint32_t v_offset_;
};

}  // namespace flashattn::gpu::nvidia
