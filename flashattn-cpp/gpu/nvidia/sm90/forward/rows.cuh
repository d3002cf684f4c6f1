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
    alibi_ = Alibi::of<Config::kUnits>(a_, job.sequence, first_query() + fragment_row(0), head());
    walk_.enter(a_, job.kept, first_key / Config::kBlockKeys);
    request_bias(first_key);
  }

  // Called during a block's product: reads what the tables do to it, and returns the next block.
  FA_DEVICE int look_ahead(int block, int end) {
    is_plain_ = walk_.is_plain();
    if (!is_plain_) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        shown_.read(r, a_, job_->sequence, job_->batch, head(), first_query() + fragment_row(r),
                    block * Config::kBlockKeys);
      }
    }
    return walk_.after(a_, [&] { return job_->kept; }, block, end);
  }

  // Whether the tables leave the block's scores as they are.
  FA_DEVICE bool is_plain() const { return is_plain_; }

  FA_DEVICE void apply_masks(Scores& scores) const {
    if (!is_plain_) shown_.hide_others(scores);
  }

  // Applies any softcap up to its tanh, and returns the factor that is still to be applied.
  FA_DEVICE float cap(Scores& products) const {
    constexpr bool kBase2 = Config::kUnits == Units::kBase2;
    if (!(a_.softcap > 0)) return kBase2 ? params_.scale_log2 : a_.scale;
    const Softcap cap(a_.scale, a_.softcap);
#pragma unroll
    for (int i = 0; i < 2 * Scores::kPerRow; ++i) products.x[i] = cap.tanh_of(products.x[i]);
    return cap.bound<Config::kUnits>();
  }

  // Turns Q K^T into scores. `visible` is the band of the lane's two queries, and `next_key` begins
  // the next block, or is -1.
  FA_DEVICE void make_scores(Scores& scores, int key, const Range (&visible)[2], int next_key) {
    const float factor = cap(scores);
#pragma unroll
    for (int r = 0; r < 2; ++r) scores.scale_row(r, factor);
    if (a_.alibi) {
#pragma unroll
      for (int r = 0; r < 2; ++r) alibi_.apply(scores, r, key - 8 * r);
    }
    if (Config::kAllOptions && !is_plain_) add_any_bias(scores, key, visible);
    if (next_key >= 0) request_bias(next_key);
    apply_masks(scores);
    if (!Config::kAllOptions) return;
    if (a_.kept && splits_tiles(a_.kept, Config::kTileRows, Config::kBlockKeys)) {
      hide_blocks(scores, a_, job_->sequence, job_->batch, head(), first_query(), key);
    }
  }

  FA_DEVICE void drop(Scores& weights, int key) const {
    if (!Config::kAllOptions || !a_.dropout) return;
    drop_weights(weights, a_.dropout, a_.dropout.nonce(job_->batch, head()), first_query(), key);
  }

  FA_DEVICE void finish_tile(Job& job, const SoftmaxIn<Config::kUnits>& softmax,
                             Fragment<Config::kValueSize>& out) const {
    store_query_rows(params_, shared_, job, warp_, softmax, out);
  }

 private:
  FA_DEVICE int head() const { return warp_rows<Config>(*job_, warp_).head; }
  FA_DEVICE int first_query() const { return warp_rows<Config>(*job_, warp_).first_query; }

  FA_DEVICE bool stages_bias() const { return Config::kMayStageBias && params_.stages_bias; }

  // Each warp loads its own rows for the block that the walk has reached, a block ahead.
  FA_DEVICE void request_bias(int key) {
    if constexpr (Config::kMayStageBias) {
      if (!stages_bias() || walk_.is_plain()) return;
      const auto load = [&](auto& tile, int channel) {
        load_tile(tile, params_.bias, Corner(a_.bias, job_->batch, first_query(), head(), channel),
                  shared_.bias_loaded[warp_], CacheHint::EVICT_NORMAL);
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

  FA_DEVICE void add_any_bias(Scores& scores, int key, const Range (&visible)[2]) {
    if (stages_bias()) return add_staged_bias(scores);
    const auto place = [&](int r) {
      const int query = lesser(first_query() + fragment_row(r), job_->sequence.q_len - 1);
      return RowPlace{job_->batch, head(), query, key, visible[r]};
    };
    apply_bias<Config::kType>(a_, combine_with<Across::kKeys>(scores, place));
  }

  FA_DEVICE void add_staged_bias(Scores& scores) {
    if constexpr (Config::kMayStageBias) {
      await_phase(shared_.bias_loaded[warp_], biases_++ % 2);
      auto& staged = shared_.staging[warp_];
      if (a_.bias.type == Type::kFp32) {
#pragma unroll
        for (int i = 0; i < Scores::kPerRow; ++i) {
          const float2 pair = staged.fp32_bias.read_floats(i % 2, i / 2);
          scores.x[2 * i] += pair.x;
          scores.x[2 * i + 1] += pair.y;
        }
      } else {
        PackedFragment<Config::kBlockKeys> bias;
        staged.bias.read(0, bias);
        add_bias<Config::kType>(scores, bias);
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
  Alibi alibi_;          // of the lane's first query; the second stands 8 further on
  uint32_t biases_ = 0;  // read so far
  MapWalk walk_;         // after look_ahead, at the next block
  bool is_plain_;
  ShownKeys<Config::kBlockKeys> shown_;
};

}  // namespace flashattn::gpu::nvidia::sm90
