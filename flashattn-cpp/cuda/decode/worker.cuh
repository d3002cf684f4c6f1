// One warp takes a tile of query rows through a segment's keys. docs/decoding.md explains why so.
#pragma once

#include "cuda/decode/queries.cuh"
#include "cuda/decode/walk.cuh"
#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"
#include "gpu/decode/results.cuh"

namespace flashattn::cuda {

template <class Config, bool kOptions>
class Worker {
 public:
  FA_DEVICE Worker(const DecodeParams& params, WorkerShared<Config>& shared, int batch,
                   int key_head)
      : params_(params),
        a_(params.a),
        shared_(shared),
        batch_(batch),
        key_head_(key_head),
        lane_(lane_index()),
        widen_(a_.k.type) {}

  // Returns whether all pages were good.
  template <class Walk>
  FA_DEVICE bool attend(const Sequence& sequence, const TileRows& rows, Walk walk) {
    const Range keys = walk.keys();
    Loader<Config> loader(params_, shared_, rows.batch, key_head_,
                          {sequence.k_start + keys.begin, sequence.k_start + keys.end});
    walk.start(loader);
    Queries<Config> queries(params_, rows, key_head_, shared_);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) walk.load(loader, stage);
    await_copies<kStages - 1>();
    __syncwarp();
    queries.prepare(a_, rows.count, shared_);
    const int first_query = rows.first_token - sequence.q_start;
    unmasked_ = shared_from(
        0, sequence.keys_of_all({first_query, first_query + ceil_div(rows.count, rows.heads)}));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lesser(fragment_row(r), rows.count - 1);
      queries_[r] = rows.token(row) - sequence.q_start;
      heads_[r] = rows.head(row);
      visible_[r] = shared_from(lane_ & ~3, sequence.keys_of(queries_[r]));
      if constexpr (kOptions) slopes_[r] = Slope::of(a_, sequence, queries_[r], heads_[r]);
    }

    for (int key = walk.first(), stage = 0; key < keys.end; key = walk.after(key, stage)) {
      __syncwarp();
      walk.load(loader, stage == 0 ? kStages - 1 : stage - 1);
      await_copies<kStages - 1>();
      __syncwarp();
      Scores products = multiply_keys(queries, stage);
      add_values(rows.count > 8 ? weigh<2>(products, queries, key, stage)
                                : weigh<1>(products, queries, key, stage),
                 stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    await_copies<0>();
    __syncwarp();
    return !loader.met_bad_page();
  }

  // Calls store(row, channel, four channels of the output, log2 sum) across the lanes.
  template <class Store>
  FA_DEVICE void finish(int rows, const Store& store) {
    float* log2_sums = shared_.k_scales[0];
    float* totals = shared_.v_scales[0];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_across<4>(softmax_.sum[r]);
      const float inverse =
          sum == 0 ? 0.0F : __fdividef(weight_unit_ > 0 ? weight_unit_ : 1.0F, sum);
      if (fragment_row(r) >= rows) continue;
      if (lane_ % 4 == 0) {
        log2_sums[fragment_row(r)] = softmax_.reference[r] + __log2f(sum);
        totals[fragment_row(r)] = total_.at(r, 0) * inverse;
      }
      float* row = shared_.output[fragment_row(r)] + channel_of<kPacking>(2 * (lane_ % 4));
#pragma unroll
      for (int i = 0; i < out_.kPerRow; ++i)
        row[channel_of<kPacking>(i / 2 * 8 + i % 2)] = out_.at(r, i) * inverse;
    }
    __syncwarp();
#pragma unroll 1
    for (int channel = 4 * lane_; channel < a_.value_size; channel += 4 * kLanes) {
      ChannelScale values[4];
#pragma unroll
      for (int i = 0; i < 4 && Config::kQuantised; ++i)
        values[i] = {a_.v_quantisation, params_.v_by_token, batch_,
                     key_head_,         channel + i,        centre_of(a_.v.type)};
#pragma unroll 1
      for (int row = 0; row < rows; ++row) {
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          x[i] = shared_.output[row][channel + i];
          if (Config::kQuantised) x[i] = (x[i] - values[i].zero * totals[row]) * values[i].scale;
        }
        store(row, channel, float4{x[0], x[1], x[2], x[3]}, log2_sums[row]);
      }
    }
    __syncwarp();
  }

  // Calls use(row, its largest score, the sum of 2^(score - that)) in one lane for each row.
  template <class Use>
  FA_DEVICE void for_each_row(int rows, const Use& use) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_across<4>(softmax_.sum[r]);
      if (fragment_row(r) < rows && lane_ % 4 == 0) {
        use(fragment_row(r), softmax_.reference[r], sum);
      }
    }
  }

 private:
  static constexpr Type kOperand = Config::kOperand;
  static constexpr int kStages = Config::kStages;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kPacking = Config::kPacking;
  static constexpr int kChunks = Config::kRowBytes / 16;
  using Scores = Fragment<kStepKeys>;
  using Weights = PackedFragment<kStepKeys>;

  // The lane already has this range. But ptxas keeps what a shuffle gave, and would otherwise
  // compute it anew at each step.
  FA_DEVICE static Range shared_from(int lane, Range keys) {
    return {__shfl_sync(kAllLanes, keys.begin, lane), __shfl_sync(kAllLanes, keys.end, lane)};
  }

  FA_DEVICE Scores multiply_keys(const Queries<Config>& queries, int stage) const {
    Scores scores;
#pragma unroll
    for (int i = 0; i < 2 * scores.kPerRow; ++i) scores.x[i] = -queries.bias[i / 2 % 2];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      PackedFragment<16> q[kPacking];
#pragma unroll
      for (int j = 0; j < kPacking; ++j)
        q[j] = queries.operand(shared_, lane_, chunk / 2 * kPacking + j);
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 16) {
        uint32_t stored[2][2];
        shared_.stages[stage].k.template read<false>(lane_, key, chunk, stored);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t k[2 * kPacking];
          widen_.keys(stored[0][half], k);
          widen_.keys(stored[1][half], k + kPacking);
#pragma unroll
          for (int j = 0; j < kPacking; ++j) {
            mma<kOperand>(scores, key / 8 + half, q[j], 0, k[2 * j], k[2 * j + 1]);
          }
        }
      }
    }
    return scores;
  }

  // The softmax of each lane's first kRows rows. A tile of up to 8 rows leaves the second at zero.
  template <int kRows>
  FA_DEVICE Weights weigh(Scores& scores, const Queries<Config>& queries, int key, int stage) {
    if (Config::kQuantised && params_.k_by_token) scale_columns(scores, shared_.k_scales[stage], 1);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kOptions && a_.softcap > 0) {
        scale_and_cap(scores, r, queries.factor[r], a_.softcap);
      } else {
        scores.scale_row(r, queries.factor[r] * kLog2E);
      }
      if (kOptions && a_.alibi) slopes_[r].apply(scores, r, key);
      if (key < unmasked_.begin || key + kStepKeys > unmasked_.end) {
        scores.keep_columns(r, {visible_[r].begin - key, visible_[r].end - key});
      }
    }
    if constexpr (kOptions) apply_tables<kRows>(scores, key);
    Rescale rescale = softmax_.absorb<kRows>(scores);
    if (Config::kQuantised && params_.v_by_token) {
      // The values' scales go into the weights, in units of the largest so far to stay within fp16.
      const float unit = fmaxf(greater(weight_unit_, 1e-30F),
                               largest_magnitude(fabsf(shared_.v_scales[stage][lane_])));
      scale_columns(scores, shared_.v_scales[stage], __fdividef(1.0F, unit));
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        rescale.factor[r] *= unit == weight_unit_ ? 1.0F : __fdividef(weight_unit_, unit);
      weight_unit_ = unit;
    }
    if (rescale.is_needed()) {
      rescale.apply(out_);
      rescale.apply(total_);
    }
    Weights weights;
    scores.template round_into<kOperand>(weights);
    return weights;
  }

  // Neither is read where the band hides a key, so its score stays -inf.
  template <int kRows>
  FA_DEVICE void apply_tables(Scores& scores, int key) const {
    const auto place = [&](int r) {
      return RowPlace{batch_, heads_[r], queries_[r], key, visible_[r]};
    };
    if (a_.bias.data != nullptr) {
      if (Config::kQuantised && a_.bias.type == Type::kBf16) {
        add_bias<Type::kBf16, Across::kKeys, kRows>(scores, a_.bias, place);
      } else {
        add_bias<kOperand, Across::kKeys, kRows>(scores, a_.bias, place);
      }
    }
    if (a_.mask.data != nullptr) apply_mask<Across::kKeys, kRows>(scores, a_.mask, place);
  }

  FA_DEVICE void add_values(const Weights& weights, int stage) {
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      constexpr uint32_t kFp16Ones = 0x3C003C00;
      if (Config::kQuantised) mma<kOperand>(total_, 0, weights, key / 16, kFp16Ones, kFp16Ones);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        uint32_t stored[2][2];
        shared_.stages[stage].v.template read<true>(lane_, key, chunk, stored);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          uint32_t v[2][kPacking];
          widen_(stored[c][0], v[0]);
          widen_(stored[c][1], v[1]);
#pragma unroll
          for (int j = 0; j < kPacking; ++j) {
            mma<kOperand>(out_, (chunk + c) * kPacking + j, weights, key / 16, v[0][j], v[1][j]);
          }
        }
      }
    }
  }

  FA_DEVICE void scale_columns(Scores& scores, const float* scales, float factor) const {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      const float scale = scales[i / 2 * 8 + 2 * (lane_ % 4) + i % 2] * factor;
      scores.at(0, i) *= scale;
      scores.at(1, i) *= scale;
    }
  }

  const DecodeParams& params_;
  const Attention& a_;
  WorkerShared<Config>& shared_;
  const int batch_;
  const int key_head_;
  const int lane_;
  const Widener<Config::kCache> widen_;

  Range unmasked_;    // the keys that all rows see
  Range visible_[2];  // those that the lane's rows see
  int queries_[2];    // the lane's rows, in their sequence
  int heads_[2];
  Slope slopes_[2];
  Softmax softmax_;
  Fragment<Config::kHeadSize> out_{};
  Fragment<8> total_{};    // the sum of the weights as rounded, which multiplies the zero points
  float weight_unit_ = 0;  // stays 0 unless the values have a scale for each token
};

}  // namespace flashattn::cuda
