// One warp's main loop: it has a quarter of the channels, in both Q K^T and P V.
#pragma once

#include "gpu/nvidia/latent/loader.cuh"
#include "gpu/nvidia/latent/queries.cuh"
#include "gpu/nvidia/latent/slab.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
class LatentWorker {
 public:
  FA_DEVICE LatentWorker(const LatentParams& params, LatentShared<Config>& shared)
      : params_(params), a_(params.a), shared_(shared), job_(shared.job), warp_(warp_index()) {}

  FA_DEVICE void run() {
    const int steps = uniform(job_.steps);
    LatentLoader<Config> loader(a_, shared_);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) loader.load(stage, steps, stage);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      shared_.rotary_queries[warp_][s][lane_index()] =
          queries_[s].load(a_, job_.rows, first_row(s), member());
    }
    const float factor = Config::kCache == Type::kE4m3 ? a_.scale * cache_scale(a_) : a_.scale;

#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      loader.load(step + kStages - 1, steps, stage == 0 ? kStages - 1 : stage - 1);
      Scores scores[kSlabs] = {};
      multiply_keys(shared_.stages[stage], scores);
      sum_over_team(scores);
      Weights weights[kSlabs];
      weigh(step, stage, factor, scores, weights);
      add_values(shared_.stages[stage], weights);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }

#pragma unroll
    for (int s = 0; s < kSlabs; ++s) finish(s);
  }

 private:
  static constexpr Type kOperand = Config::kOperand;
  static constexpr bool kScaledByToken = Config::kCache == Type::kMla656;
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr int kStages = Config::kStages;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kPacking = Config::kPacking;
  static constexpr int kOwnChunks = kOwnLatent / 8 / kPacking;
  using Row = LatentRow<Config::kCache>;
  using Stage = LatentStage<Config>;
  using Scores = Fragment<kStepKeys>;
  using Weights = PackedFragment<kStepKeys>;

  FA_DEVICE int member() const { return warp_ % Config::kTeamWarps; }
  FA_DEVICE int first_row(int slab) const {
    return (warp_ / Config::kTeamWarps * kSlabs + slab) * kWarpRows;
  }

  FA_DEVICE static void widen(uint32_t stored, uint32_t* operands) {
    constexpr Type kStored = Config::kQuantised ? Type::kE4m3 : Config::kCache;
    const Widener<kStored> widener(kStored);
    widener(stored, operands);
  }

  // The scale of the warp's channels of a key.
  FA_DEVICE float token_scale(const Stage& stage, int key) const {
    return reinterpret_cast<const float*>(&stage.rows[key][Row::kLatentChunks])[member()];
  }

  FA_DEVICE void scale_columns(const Stage& stage, float factor, Scores (&scores)[kSlabs]) const {
#pragma unroll
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const float scale = token_scale(stage, i / 2 * 8 + 2 * (lane_index() % 4) + i % 2) * factor;
#pragma unroll
      for (int n = 0; n < 2 * kSlabs; ++n) scores[n / 2].at(n % 2, i) *= scale;
    }
  }

  FA_DEVICE void multiply_keys(Stage& stage, Scores (&scores)[kSlabs]) const {
    const int lane = lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kOwnChunks; chunk += 2) {
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 16) {
        uint32_t stored[2][2];
        stage.template read<false>(lane, key, member() * kOwnChunks + chunk, stored);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t k[2 * kPacking];
          widen(stored[0][half], k);
          widen(stored[1][half], k + kPacking);
#pragma unroll
          for (int j = 0; j < kPacking * kSlabs; ++j) {
            const int step = j / kSlabs;
            mma<kOperand>(scores[j % kSlabs], key / 8 + half, queries_[j % kSlabs].latent,
                          chunk / 2 * kPacking + step, k[2 * step], k[2 * step + 1]);
          }
        }
      }
    }
    if constexpr (!kScaledByToken) multiply_rotary<kOperand>(stage, scores);
#pragma unroll
    for (int s = 0; s < kSlabs && Config::kQuantised; ++s) {
      Rescale{{queries_[s].unit[0], queries_[s].unit[1]}}.apply(scores[s]);
    }
    if constexpr (kScaledByToken) {
      scale_columns(stage, 1, scores);
      if (a_.q.type == Type::kBf16) {
        multiply_rotary<Type::kBf16>(stage, scores);
      } else {
        multiply_rotary<Type::kFp16>(stage, scores);
      }
    }
  }

  template <Type kType>
  FA_DEVICE void multiply_rotary(Stage& stage, Scores (&scores)[kSlabs]) const {
    constexpr int kChunks = Config::kCache == Type::kE4m3 ? 1 : 2;
    if (!kScaledByToken && a_.head_size == kLatentChannels) return;
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      uint32_t stored[2][2];
      const unsigned lane = lane_index();
      stage.template read<false, kChunks>(lane, key, Row::kFirstRotary + member() * kChunks,
                                          stored);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t k[2] = {stored[0][half], stored[1][half]};
        if constexpr (kChunks == 1) widen(stored[0][half], k);
#pragma unroll
        for (int i = 0; i < 2 && kScaledByToken; ++i) k[i] = from_bf16_pair<kType>(k[i]);
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) {
          const uint4 q = shared_.rotary_queries[warp_][s][lane];
          mma<kType>(scores[s], key / 8 + half, PackedFragment<kOwnRotary>{{q.x, q.y, q.z, q.w}}, 0,
                     k[0], k[1]);
        }
      }
    }
  }

  // All of a team's warps add in the same order, and so get the same scores.
  FA_DEVICE void sum_over_team(Scores (&scores)[kSlabs]) const {
    constexpr int kQuads = kStepKeys / 8;
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kSlabs * kQuads; ++i) {
      const float* x = &scores[i / kQuads].x[i % kQuads * 4];
      shared_.products[warp_][i / kQuads][i % kQuads][lane] = {x[0], x[1], x[2], x[3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSlabs * kQuads; ++i) {
      float* x = &scores[i / kQuads].x[i % kQuads * 4];
#pragma unroll
      for (int m = 0; m < Config::kTeamWarps; ++m) {
        const float4 part = shared_.products[warp_ - member() + m][i / kQuads][i % kQuads][lane];
        const float parts[] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int n = 0; n < 4; ++n) x[n] = m == 0 ? parts[n] : x[n] + parts[n];
      }
    }
  }

  FA_DEVICE void weigh(int step, int slot, float factor, Scores (&scores)[kSlabs],
                       Weights (&weights)[kSlabs]) {
    const Stage& stage = shared_.stages[slot];
    float shrinkage = 1;
    if constexpr (kScaledByToken) {
      shrinkage = weight_unit_.admit(fabsf(token_scale(stage, lane_index() % kStepKeys)));
    }
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const uint32_t hidden =
          SlabSoftmax::find_hidden(job_, first_row(s), step, shared_.missing[slot]);
      const Rescale rescale = times(softmax_[s].weigh(a_, hidden, factor, scores[s]), shrinkage);
      if (rescale.is_needed()) rescale.apply(out_[s]);
    }
    if constexpr (kScaledByToken)
      scale_columns(stage, __fdividef(1.0F, weight_unit_.value), scores);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) scores[s].template round_into<kOperand>(weights[s]);
  }

  FA_DEVICE void add_values(Stage& stage, const Weights (&weights)[kSlabs]) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < kOwnChunks; chunk += 2) {
        uint32_t stored[2][2];
        stage.template read<true>(lane, key, member() * kOwnChunks + chunk, stored);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          uint32_t v[2][kPacking];
          widen(stored[c][0], v[0]);
          widen(stored[c][1], v[1]);
#pragma unroll
          for (int j = 0; j < kPacking * kSlabs; ++j) {
            const int group = j / kSlabs;
            mma<kOperand>(out_[j % kSlabs], (chunk + c) * kPacking + group, weights[j % kSlabs],
                          key / 16, v[0][group], v[1][group]);
          }
        }
      }
    }
  }

  FA_DEVICE void finish(int s) {
    Rescale scale = softmax_[s].finish(params_, job_, first_row(s), member() == 0);
    if constexpr (kScaledByToken) scale = times(scale, weight_unit_.value);
    if constexpr (Config::kQuantised) restore_order(out_[s]);
    store_slab(params_, job_, first_row(s), member() * kOwnLatent, out_[s], scale,
               Config::kQuantised ? a_.out.type : kOperand);
  }

  // Widening has left lane p of a row with the channels 4p, 4p + 2, 4p + 1 and 4p + 3 of every 16.
  FA_DEVICE static void restore_order(Fragment<kOwnLatent>& out) {
    const int part = lane_index() % 4;
#pragma unroll
    for (int n = 0; n < out.kPerRow; n += 2) {
      const int r = n / 2 % 2;
      const int i = n / 4 * 4;
      const float x[] = {out.at(r, i), out.at(r, i + 2), out.at(r, i + 1), out.at(r, i + 3)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int source = j / 2 * 2 + part / 2;
        const float low = __shfl_sync(kAllLanes, x[j % 2], source, 4);
        const float high = __shfl_sync(kAllLanes, x[2 + j % 2], source, 4);
        out.at(r, i + j) = part % 2 == 0 ? low : high;
      }
    }
  }

  const LatentParams& params_;
  const Attention& a_;
  LatentShared<Config>& shared_;
  const LatentJob& job_;
  const int warp_;

  SlabQueries<Config> queries_[kSlabs];
  SlabSoftmax softmax_[kSlabs];
  Fragment<kOwnLatent> out_[kSlabs] = {};
  WeightUnit weight_unit_;
};

}  // namespace flashattn::gpu::nvidia
