// What the Consumer's rows are in the forward kernel: consecutive queries of one head. It also
// applies softcap, ALiBi, bias, masks and dropout to their scores.
#pragma once

#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/sm90/forward/epilogue.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class QueryRows {
 public:
  using Params = ForwardParams;
  using Shared = ForwardShared<Config>;
  using Scores = Fragment<Config::kBlockKeys>;

  FA_DEVICE QueryRows(const Params& params, Shared& shared, int warp)
      : params_(params), a_(params.a), shared_(shared), warp_(warp) {}

  // Of one of the warpgroup's rows. Those past the last query repeat it, and are not stored.
  FA_DEVICE Range keys_of(const Job& job, int row) const {
    const int first = warpgroup_rows<Config>(job, warp_ / 4).first_query;
    return job.sequence.keys_of(lesser(first + row, job.sequence.q_len - 1));
  }

  // Where the warpgroup's blocks end, if the keys of its last row end at `last_key`.
  FA_DEVICE int end_block(const Job& job, int last_key) const {
    if (Config::kFeatured && job.kept) return job.blocks.end;
    const int first = warpgroup_rows<Config>(job, warp_ / 4).first_query;
    const int seen = first < job.sequence.q_len ? last_key : 0;
    return greater(ceil_div(seen, Config::kBlockKeys), job.blocks.begin + 1);
  }

  FA_DEVICE void begin_tile(const Job& job, int first_key) {
    job_ = &job;
    if (a_.dropout) nonce_ = a_.dropout.nonce(uniform(job.batch), uniform(head()));
    if (Config::kStagesBias && uniform(job.starts_plain) == 0) request_bias(first_key);
    was_careful_ = true;
  }

  // Called during the product with the n-th block of keys: reads what the tables do to it, and
  // returns the next block.
  FA_DEVICE int look_ahead(int block, uint32_t n) {
    note_ = {uniform(shared_.notes[shared_.k_ring.stage(n)].bits)};
    if (hides_keys()) shown_.read(a_, job_->tables, first_query(), block * Config::kBlockKeys);
    return note_.next_block();
  }

  FA_DEVICE bool hides_keys() const { return note_.has(BlockNote::kHides); }

  FA_DEVICE void apply_masks(Scores& scores) const {
    if (hides_keys()) shown_.hide_others(scores);
  }

  // With a bias, a step may be quick if it is plain, and has its row_max from one that was.
  FA_DEVICE bool may_be_quick(int /*next_block*/) const {
    return !note_.has(BlockNote::kChanged) && !note_.has(BlockNote::kNextIsChanged);
  }

  FA_DEVICE void note_quick_step() {
    was_careful_ = false;
    request_next_bias();
  }

  // Turns Q K^T into scores.
  FA_DEVICE void make_scores(Scores& scores, int key) {
    const float factor = apply_cap<Config::kUnits>(scores, a_, params_.scale_log2);
    if (Config::kStagesBias && note_.has(BlockNote::kChanged)) {
      add_staged_bias(scores, factor);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores.scale_row(r, factor);
    }
    if (!Config::kStagesBias && a_.alibi) {
      // The lane's second query stands 8 further on.
      const auto alibi =
          Alibi::of<Config::kUnits>(a_, job_->sequence, first_query() + fragment_row(0), head());
#pragma unroll
      for (int r = 0; r < 2; ++r) alibi.apply(scores, r, key - 8 * r);
    }
    if (Config::kAllOptions && note_.has(BlockNote::kChanged)) add_direct_bias(scores, key);
    request_next_bias();
    apply_masks(scores);
    if (!Config::kAllOptions) return;
    if (a_.kept && splits_tiles(a_.kept, Config::kTileRows, Config::kBlockKeys)) {
      hide_blocks(scores, a_, job_->sequence, job_->batch, head(), first_query(), key);
    }
  }

  FA_DEVICE void drop(Scores& weights, int key) const {
    if (!a_.dropout) return;
    drop_weights(weights, a_.dropout, nonce_, first_query(), key);
  }

  FA_DEVICE void finish_tile(Job& job, const SoftmaxIn<Config::kUnits>& softmax,
                             Fragment<Config::kValueSize>& out) const {
    store_query_rows(params_, shared_, job, warp_, softmax, out,
                     Config::kStagesBias && was_careful_);
  }

 private:
  FA_DEVICE int head() const { return warp_rows<Config>(*job_, warp_).head; }
  FA_DEVICE int first_query() const { return warp_rows<Config>(*job_, warp_).first_query; }

  FA_DEVICE void request_next_bias() {
    if (Config::kStagesBias && note_.has(BlockNote::kNextIsChanged))
      request_bias(note_.next_block() * Config::kBlockKeys);
  }

  // Each warp loads its own rows, a block ahead.
  FA_DEVICE void request_bias(int key) {
    if constexpr (Config::kStagesBias) {
      const auto load = [&](auto& tile, int channel) {
        const int rows = bias_rows(a_, kWarpRows);
        Barrier& barrier = shared_.bias_loaded[warp_];
        barrier.arrive_and_expect_tx(rows * (sizeof tile / kWarpRows));
        const Corner corner(a_.bias, job_->batch, rows > 1 ? first_query() : 0, head(), channel);
        load_rows(tile, 0, params_.bias, corner, barrier, CacheHint::EVICT_NORMAL);
      };
      if (cute::elect_one_sync()) {
        if (a_.bias.type == Type::kFp32) {
          load(shared_.staging[warp_].fp32_bias, 2 * key);
        } else {
          load(shared_.staging[warp_].bias, key);
        }
      }
      __syncwarp();
    }
  }

  FA_DEVICE void add_direct_bias(Scores& scores, int key) const {
    const auto place = [&](int r) {
      const int query = lesser(first_query() + fragment_row(r), job_->sequence.q_len - 1);
      return RowPlace{job_->batch, head(), query, key, job_->sequence.keys_of(query)};
    };
    apply_bias<Config::kType>(a_, combine_with<Across::kKeys>(scores, place));
  }

  // It also scales the products.
  FA_DEVICE void add_staged_bias(Scores& scores, float factor) {
    if constexpr (Config::kStagesBias) {
      await_phase(shared_.bias_loaded[warp_], biases_++ % 2);
      auto& staged = shared_.staging[warp_];
      const int rows = bias_rows(a_, kWarpRows);
      if (a_.bias.type == Type::kFp32) {
#pragma unroll
        for (int i = 0; i < Scores::kPerRow; ++i) {
          const float2 pair = staged.fp32_bias.read_floats(fragment_row(i % 2) & (rows - 1), i / 2);
          scores.x[2 * i] = fmaf(scores.x[2 * i], factor, pair.x);
          scores.x[2 * i + 1] = fmaf(scores.x[2 * i + 1], factor, pair.y);
        }
      } else {
        PackedFragment<Config::kBlockKeys> bias;
        staged.bias.read(0, bias, rows);
        add_bias<Config::kType>(scores, 0, factor, bias);
      }
      wgmma::pin(scores);
      publish_shared_accesses();  // before the next block overwrites it
    }
  }

  const ForwardParams& params_;
  const Attention& a_;
  ForwardShared<Config>& shared_;
  const int warp_;

  const Job* job_ = nullptr;
  uint32_t biases_ = 0;  // read so far
  Nonce nonce_{};
  BlockNote note_;
  bool was_careful_;  // in all of the tile's steps
  ShownKeys<Config::kBlockKeys> shown_;
};

}  // namespace flashattn::gpu::nvidia::sm90
