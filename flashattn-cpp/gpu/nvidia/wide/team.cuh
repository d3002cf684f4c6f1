// The main loop for few rows. A *team* of warps has a slab, and each warp a quarter of every 128
// bytes of a row, in both Q K^T and P V. Keys and values take turns in one ring of buffers.
#pragma once

#include "gpu/nvidia/wide/loader.cuh"
#include "gpu/nvidia/wide/quantised.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
class TeamWorker {
 public:
  FA_DEVICE TeamWorker(const WideParams& params, WideShared<Config>& shared)
      : params_(params), a_(params.a), shared_(shared), job_(shared.job), warp_(warp_index()) {}

  FA_DEVICE void run() {
    static_assert(kWideBuffers % 2 == 1);
    WideLoader<Config> loader(params_, shared_);
#pragma unroll 1
    for (int buffer = 0; buffer < kWideBuffers - 1; buffer += 2) {
      loader.load_values(buffer + 1, loader.load_keys(buffer));
    }
    if constexpr (Config::kQuantised) {
      query_units_ =
          read_scaled_queries(params_, job_.rows, first_channel(), kGroupChannels, queries_);
    } else {
      read_query_slab(a_, job_.rows, first_row(), first_channel(), kGroupChannels, queries_);
    }

    const int end = uniform(job_.keys.end);
#pragma unroll 1
    for (int key = uniform(job_.keys.begin); key < end; key += kWideStepKeys) {
      const int for_keys = advance();
      Scores scores = multiply_keys();
      const uint32_t values = loader.load_keys(for_keys);
      share_products(scores);
      const int for_values = advance();
      sum_over_team(scores);
      loader.load_values(for_values, values);
      add_values(weigh(key, scores));
    }
    await_tiles();
    finish();
  }

 private:
  static constexpr Type kOperand = Config::kOperand;
  static constexpr int kPacking = Config::kPacking;
  // A group is 128 bytes of a row.
  static constexpr int kOwnChannels = 16 * kPacking;
  static constexpr int kGroupChannels = kOwnChannels * kWideTeamWarps;
  static constexpr int kGroups = Config::kHeadSize / kGroupChannels;
  static constexpr int kQuads = kWideStepKeys / 8;  // of a lane's scores
  using Scores = Fragment<kWideStepKeys>;

  FA_DEVICE int member() const { return warp_ % kWideTeamWarps; }
  FA_DEVICE int first_channel() const { return kOwnChannels * member(); }
  FA_DEVICE int first_row() const { return warp_ / kWideTeamWarps * kWarpRows; }

  // Waits for the next buffer, and returns the last one, which all warps have then read.
  FA_DEVICE int advance() {
    await_copies<kWideBuffers - 2>();
    __syncthreads();
    const int last = buffer_;
    buffer_ = last + 1 == kWideBuffers ? 0 : last + 1;
    return last;
  }

  // The lane's row of the warp's first two chunks. Each group lies 8 chunks further.
  FA_DEVICE const cute::uint128_t* own_chunks(Over summed) const {
    const unsigned lane = lane_index();
    // The order in which the matrices have to arrive.
    const unsigned row = summed == Over::kRows ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned chunk = summed == Over::kRows ? lane / 16 : lane / 8 % 2;
    return &shared_.buffer(buffer_).at(row, 2 * member() + chunk);
  }

  // Widens two registers of the cache's numbers into kPacking operands each.
  FA_DEVICE static void widen(const uint32_t (&stored)[2], uint32_t (&operands)[2 * kPacking]) {
    const Widener<Config::kCache == Type::kInt8 ? Type::kUint8 : Config::kCache> widener(
        Config::kCache);
    widener(stored[0], operands);
    widener(stored[1], operands + kPacking);
  }

  FA_DEVICE Scores multiply_keys() const {
    const cute::uint128_t* const chunks = own_chunks(Over::kColumns);
    Scores scores{};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      uint32_t stored[2][2];
      read_matrices<false>(chunks[8 * g], stored);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t k[2 * kPacking];
        widen(stored[half], k);
#pragma unroll
        for (int j = 0; j < kPacking; ++j)
          mma<kOperand>(scores, half, queries_, g * kPacking + j, k[2 * j], k[2 * j + 1]);
      }
    }
    if constexpr (Config::kQuantised) {
      query_units_.apply(scores);
      if (params_.k_by_token) scale_columns(scores, shared_.scales[buffer_], 1);
    }
    return scores;
  }

  FA_DEVICE void share_products(const Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* x = &scores.x[4 * i];
      shared_.products[warp_][i][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
  }

  // Each warp adds its neighbour's products to its own, and then the other pair's sum. Addition
  // commutes, so all get the same scores.
  FA_DEVICE void sum_over_team(Scores& scores) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto of = [&](int other) { return shared_.products[warp_ ^ other][i][lane]; };
      const float4 near = of(1);
      const float4 far[] = {of(2), of(3)};
      float* x = &scores.x[4 * i];
      x[0] = (x[0] + near.x) + (far[0].x + far[1].x);
      x[1] = (x[1] + near.y) + (far[0].y + far[1].y);
      x[2] = (x[2] + near.z) + (far[0].z + far[1].z);
      x[3] = (x[3] + near.w) + (far[0].w + far[1].w);
    }
  }

  FA_DEVICE Square weigh(int key, Scores& scores) {
    const uint32_t hidden = hidden_by_band<kWideStepKeys>(job_, first_row(), key);
    Rescale rescale = softmax_.weigh(a_, hidden, a_.scale, scores);
    if (Config::kQuantised && params_.v_by_token) {
      const float* const scales = shared_.scales[buffer_];
      rescale = times(rescale, weight_unit_.admit(fabsf(scales[lane_index() % kWideStepKeys])));
      scale_columns(scores, scales, __fdividef(1.0F, weight_unit_.value));
    }
    rescale_if_needed(rescale, out_);
    return round_square<kOperand>(scores, 0);
  }

  FA_DEVICE void add_values(const Square& weights) {
    const cute::uint128_t* const chunks = own_chunks(Over::kRows);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      uint32_t stored[2][2];
      read_matrices<true>(chunks[8 * g], stored);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        uint32_t v[2 * kPacking];
        widen(stored[c], v);
#pragma unroll
        for (int j = 0; j < kPacking; ++j)
          mma<kOperand>(out_, (2 * g + c) * kPacking + j, weights, 0, v[j], v[kPacking + j]);
      }
    }
  }

  FA_DEVICE void finish() {
    Rescale scale = softmax_.finish<false>(params_, job_, first_row(), member() == 0);
    if constexpr (Config::kQuantised) {
      if (params_.v_by_token) scale = times(scale, weight_unit_.value);
      restore_values(params_, job_.rows, first_channel(), kGroupChannels, out_);
    }
    store_output<kPacking>(params_, job_, first_row(), first_channel(), kGroupChannels, out_, scale,
                           Config::kQuantised ? a_.out.type : kOperand);
  }

  const WideParams& params_;
  const Attention& a_;
  WideShared<Config>& shared_;
  const LatentJob& job_;
  const int warp_;

  int buffer_ = kWideBuffers - 1;  // that is being read
  PackedFragment<kOwnChannels * kGroups> queries_;
  SlabSoftmax softmax_;
  Fragment<kOwnChannels * kGroups> out_{};
  // Both only for a quantised cache.
  Rescale query_units_;
  WeightUnit weight_unit_;
};

}  // namespace flashattn::gpu::nvidia
