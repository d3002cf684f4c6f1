// Streams a range of keys and values of one head through a warp's own ring of buffers.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/mma.cuh"
#include "gpu/row_offsets.h"

namespace flashattn::cuda {

template <class Config>
struct Stage {
  using Tile = SwizzledTile<Config::kStepKeys, Config::kRowBytes>;
  Tile k, v;
};

// A warp's shared memory.
template <class Config>
struct WorkerShared {
  using QueryTile = SwizzledTile<kDecodeRows, 2 * Config::kHeadSize>;
  static_assert(sizeof(QueryTile) <= sizeof(Stage<Config>));

  // Queries that stay here have a further buffer. Those bound for registers pass through the last
  // stage, before keys are first loaded into it.
  static constexpr int kQueryOffset =
      (Config::kStages - Config::kQueriesInRegisters) * sizeof(Stage<Config>);

  union {
    Stage<Config> stages[Config::kStages];
    float output[kDecodeRows][Config::kHeadSize];
    uint8_t bytes[kQueryOffset + sizeof(QueryTile)];
  };
  // Where k or v has a scale for each token.
  float k_scales[Config::kStages][Config::kStepKeys];
  float v_scales[Config::kStages][Config::kStepKeys];

  FA_DEVICE QueryTile& queries() { return reinterpret_cast<QueryTile&>(bytes[kQueryOffset]); }
};

struct StepTokens {
  int first;
  int first_wanted;
};

// Lane i finds where each step's i-th key lies, a step ahead, and all lanes share out the copying.
// What is outside the range or on a bad page is not read, and arrives as zeros.
template <class Config>
class Loader {
 public:
  FA_DEVICE Loader(const DecodeParams& params, WorkerShared<Config>& shared, int batch, int head,
                   Range tokens)
      : params_(params),
        a_(params.a),
        shared_(shared),
        batch_(batch),
        head_(head),
        end_(tokens.end),
        lane_(lane_index()),
        token_(tokens.begin + lane_ % Config::kStepKeys),
        k_(a_.k, head, a_.head_size, lane_),
        v_(a_.v, head, a_.value_size, lane_) {
    look_up();
  }

  // Copies a step, and goes on to the one that follows it in the cache.
  FA_DEVICE void load(int stage) {
    copy(stage);
    token_ += Config::kStepKeys;
    look_up();
  }

  // Makes a step the next one.
  FA_DEVICE void seek(StepTokens step) {
    token_ = step.first + lane_ % Config::kStepKeys;
    if (token_ < step.first_wanted) token_ = end_;
    look_up();
  }

  // Starts the next step's copies as one group.
  FA_DEVICE void copy(int stage) {
    const bool wanted = token_ < end_;
    const bool exists = wanted && (!a_.pages || a_.pages.exists(slot_.page));
    met_bad_page_ |= wanted != exists;
    if (__any_sync(kAllLanes, wanted)) {
      const uint32_t target = stream_target(&shared_.stages[stage], lane_);
      copy_rows(target, k_, exists ? row_offset(a_.k) : kNoRow);
      copy_rows(target + sizeof(Tile), v_, exists ? row_offset(a_.v) : kNoRow);
      if constexpr (Config::kQuantised) {
        if (params_.k_by_token)
          copy_scale(shared_.k_scales[stage], a_.k_quantisation.scales, exists);
        if (params_.v_by_token)
          copy_scale(shared_.v_scales[stage], a_.v_quantisation.scales, exists);
      }
    }
    commit_copies();
  }

  FA_DEVICE bool met_bad_page() const { return __any_sync(kAllLanes, met_bad_page_); }

 private:
  using Tile = typename Stage<Config>::Tile;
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
      asm("" : "+l"(first));  // or the sum is taken apart again, and redone for each row
    }
  };

  FA_DEVICE void look_up() {
    if (token_ < end_) slot_ = a_.pages.slot(batch_, token_);
  }

  // In chunks.
  FA_DEVICE uint32_t row_offset(const Rows& t) const {
    return slot_.page *
               static_cast<uint32_t>(static_cast<uint64_t>(t.batch_stride) / kChunkElements) +
           slot_.token *
               static_cast<uint32_t>(static_cast<uint64_t>(t.token_stride) / kChunkElements);
  }

  FA_DEVICE void copy_rows(uint32_t tile, const Source& source, uint32_t own_offset) const {
    const unsigned lane = lane_;
#pragma unroll
    for (int first = 0; first < Config::kStepKeys; first += kLanes / kRowLanes) {
      const unsigned row = first + lane / kRowLanes;
      const uint32_t offset = __shfl_sync(kAllLanes, own_offset, row);
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; chunk += kRowLanes) {
        stream_async(tile + 16 * Tile::index(row, chunk + lane % kRowLanes),
                     source.first + offset + chunk, offset != kNoRow && chunk < source.remaining);
      }
    }
  }

  FA_DEVICE void copy_scale(float* to, const Rows& scales, bool exists) const {
    const int64_t at = exists ? scales.offset(slot_.page, slot_.token, head_) : 0;
    copy_async<4>(to + lane_, static_cast<const float*>(scales.data) + at, exists);
  }

  const DecodeParams& params_;
  const Attention& a_;
  WorkerShared<Config>& shared_;
  const int batch_;
  const int head_;
  const int end_;
  const int lane_;
  int token_;
  const Source k_, v_;
  Slot slot_{};
  bool met_bad_page_ = false;
};

}  // namespace flashattn::cuda
