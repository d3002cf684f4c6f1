// Decoding's main loop: one warp takes a query tile through a segment. See
// docs/kernels/decoding.md.
#pragma once

#include "gpu/kernels/decode/results.cuh"
#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/decode/output.cuh"
#include "gpu/nvidia/decode/queries.cuh"
#include "gpu/nvidia/decode/walk.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia {

template <class Config, bool kOptions>
class Worker {
 public:
  using Walk = std::conditional_t<kOptions, KeptWalk<Config>, StraightWalk<Config>>;

  // `tile_steps` is the scheduler's estimate for the segment's whole tile.
  FA_DEVICE Worker(const DecodeParams& params, WorkerShared<Config>& shared, const Segment& segment,
                   const TileRows& rows, int key_head, int tile_steps)
      : params_(params),
        a_(params.a),
        shared_(shared),
        rows_(rows),
        key_head_(key_head),
        lane_(lane_index()),
        place_(TilePlace<Tile>::of(shared.stages[0].k, lane_ % 16, lane_ / 16)),
        widen_(a_.k.type),
        walk_(a_, params.split, segment, rows, tile_steps),
        loader_(params, shared, rows.batch, key_head, segment.sequence.k_start + walk_.keys().end) {
  }

  // Prefetches into L2 while the predecessor ends. Steps 1 and 3 measured best.
  FA_DEVICE void prefetch(int k_start) const {
#pragma unroll 1
    for (unsigned first = 0; first < 2 * kStepKeys; first += kLanes) {
      const unsigned i = first + lane_;
      const int step = 1 + i / kStepKeys * 2;
      loader_.prefetch(k_start + walk_.keys().begin + step * kStepKeys + i % kStepKeys);
    }
  }

  // Starts the copies that `start` needs. It writes nothing to global memory.
  FA_DEVICE void fetch() {
#pragma unroll(kOptions ? 1 : kStages)
    for (int stage = 0; stage < kStages; ++stage) loader_.look_up(stage, walk_.next_for(stage));
    queries_.fetch(params_, rows_, key_head_, shared_);
  }

  // The prologue, once those have arrived: fills the stages and prepares the queries.
  FA_DEVICE void start(const Sequence& sequence) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage == kStages - 1) {
        queries_.prepare(a_, rows_.count, shared_);
        __syncwarp();
        if constexpr (Config::kQuantised)
          out_.fetch_scales(params_, rows_.batch, key_head_, shared_);
      }
      loader_.load(stage, walk_.next_for(stage));
    }
    const int first_query = rows_.first_token - sequence.q_start;
    unmasked_ = shuffled_from(
        0, sequence.keys_of_all({first_query, first_query + ceil_div(rows_.count, rows_.heads)}));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lesser(fragment_row(r), rows_.count - 1);
      positions_[r] = rows_.token(row) - sequence.q_start;
      heads_[r] = rows_.head(row);
      visible_[r] = shuffled_from(lane_ & ~3, sequence.keys_of(positions_[r]));
      if constexpr (kOptions) alibi_[r] = Alibi::of<kUnits>(a_, sequence, positions_[r], heads_[r]);
    }
  }

  // Returns whether all pages were good.
  FA_DEVICE bool attend() {
    for (int key = walk_.first(), stage = 0; key < walk_.keys().end;
         key = walk_.after(key, stage)) {
      await_copies<kStages - 1>();
      __syncwarp();
      Scores products = multiply_keys(stage);
      add_values(rows_.count > 8 ? weigh<2>(products, key, stage) : weigh<1>(products, key, stage),
                 stage);
      keep_in_step();
      loader_.load(stage, walk_.next_for(stage));
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    drain_copies();
    return !loader_.met_bad_page();
  }

  // Writes the rows to the partial result that begins at row `partial`, or if that is negative, to
  // the output. They are `good` unless they met a bad page.
  FA_DEVICE void finish(int partial, bool good) {
    finish_row(0, partial, good);
    if (rows_.count > 8) finish_row(1, partial, good);
    __syncwarp();
  }

 private:
  static constexpr Type kOperand = Config::kOperand;
  static constexpr int kStages = Config::kStages;
  static constexpr int kStepKeys = Config::kStepKeys;
  static constexpr int kPacking = Config::kPacking;
  static constexpr int kChunks = Config::kRowBytes / 16;
  static constexpr float kSlack = 8;  // lazy rescaling: how far a score may exceed row_max
  static constexpr Units kUnits = kOptions ? Units::kNatural : Units::kBase2;
  using Tile = typename Stage<Config>::Tile;
  using Scores = Fragment<kStepKeys>;
  using Weights = PackedFragment<kStepKeys>;

  // The lane already has this range, but ptxas keeps a shuffle's result in registers, and would
  // otherwise recompute it at each step.
  FA_DEVICE static Range shuffled_from(int lane, Range keys) {
    return {__shfl_sync(kAllLanes, keys.begin, lane), __shfl_sync(kAllLanes, keys.end, lane)};
  }

  // Warps on adjacent heads of the same keys read faster if their loads are issued together.
  FA_DEVICE void keep_in_step() const {
    if (!kOptions && params_.blocks_share_slots) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  FA_DEVICE void finish_row(int r, int partial, bool good) {
    const int row = lane_ / 4 + 8 * r;
    const bool reports = row < rows_.count && lane_ % 4 == 0;
    const int channels = row < rows_.count ? a_.value_size : 0;
    const SoftmaxState state = softmax_.state(r);
    const float inverse = state.row_sum == 0
                              ? 0.0F
                              : fast_divide(weight_unit_ > 0 ? weight_unit_ : 1.0F, state.row_sum);
    if (partial >= 0) {
      const Partials& partials = params_.partials;
      float* const first = partials.outputs + int64_t{partial + row} * a_.value_size;
      out_.for_each_quad(r, inverse, a_.v.type, shared_, [&](int channel, float4 x) {
        if (channel < channels) *reinterpret_cast<float4*>(first + channel) = x;
      });
      store_partial_state(reports, partials, partial + row, state, good);
    } else {
      const ResultRow result(a_, rows_, lesser(row, rows_.count - 1), state, good);
      out_.for_each_quad(r, inverse, a_.v.type, shared_, [&](int channel, float4 x) {
        result.store(channel < channels, channel, x);
      });
      result.template store_lse<kOptions>(reports);
    }
    __syncwarp();
  }

  // Reads 16 rows of two chunks, as SwizzledTile::read does. `tile` counts bytes from the stage.
  template <bool kTransposed>
  FA_DEVICE void read(int stage, int tile, int key, int chunk, uint32_t (&x)[2][2]) const {
    const TilePlace<Tile> place{place_.address + stage * static_cast<int>(sizeof(Stage<Config>))};
    read_matrices<kTransposed>(*static_cast<const cute::uint128_t*>(
                                   __cvta_shared_to_generic(place.after(key, chunk) + tile)),
                               x);
  }

  FA_DEVICE Scores multiply_keys(int stage) const {
    Scores scores;
#pragma unroll
    for (int i = 0; i < 2 * scores.kPerRow; ++i) scores.x[i] = -queries_.bias[i / 2 % 2];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      PackedFragment<16> q[kPacking];
#pragma unroll
      for (int j = 0; j < kPacking; ++j)
        q[j] = queries_.operand(shared_, lane_, chunk / 2 * kPacking + j);
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 16) {
        uint32_t stored[2][2];
        read<false>(stage, 0, key, chunk, stored);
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
  FA_DEVICE Weights weigh(Scores& scores, int key, int stage) {
    if constexpr (Config::kQuantised) {
      if (params_.k_by_token) scale_columns<kRows>(scores, shared_.k_scales[stage], 1);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kOptions && a_.softcap > 0) {
        scale_and_cap<kUnits>(scores, r, queries_.factor[r], a_.softcap);
      } else {
        scores.scale_row(r, queries_.factor[r] * kUnitFactor<kUnits>);
      }
      if (kOptions && a_.alibi) alibi_[r].apply(scores, r, key);
      if (key < unmasked_.begin || key + kStepKeys > unmasked_.end) {
        scores.keep_columns(r, {visible_[r].begin - key, visible_[r].end - key});
      }
    }
    if constexpr (kOptions) apply_all_tables<kRows>(scores, key);
    Rescale rescale = softmax_.absorb_lazily<kRows>(scores, kOptions ? 0 : kSlack);
    if constexpr (Config::kQuantised) {
      if (params_.v_by_token) fold_value_scales<kRows>(scores, shared_.v_scales[stage], rescale);
    }
    if (rescale.is_needed()) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) out_.scale_row(r, rescale.factor[r]);
    }
#pragma unroll
    for (int i = 0; i < scores.kPerRow && kRows == 1; ++i) scores.at(1, i) = 0;
    Weights weights;
    scores.template round_into<kOperand>(weights);
    return weights;
  }

  // Folds per-token V scales into the weights, relative to the largest so far to stay within fp16.
  template <int kRows>
  FA_DEVICE void fold_value_scales(Scores& weights, const float* scales, Rescale& rescale) {
    const float unit =
        fmaxf(greater(weight_unit_, 1e-30F), largest_magnitude(fabsf(scales[lane_])));
    scale_columns<kRows>(weights, scales, __fdividef(1.0F, unit));
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rescale.factor[r] *= unit == weight_unit_ ? 1.0F : __fdividef(weight_unit_, unit);
    weight_unit_ = unit;
  }

  // Neither bias nor mask is read where the band hides a key, so its score stays -inf.
  template <int kRows>
  FA_DEVICE void apply_all_tables(Scores& scores, int key) const {
    const auto place = [&](int r) {
      return RowPlace{rows_.batch, heads_[r], positions_[r], key, visible_[r]};
    };
    // Over a quantised cache the operands are fp16, whatever the type of q and of the bias.
    constexpr Type kOtherType = Config::kQuantised ? Type::kBf16 : kOperand;
    apply_tables<kOperand, kOtherType>(a_, combine_with<Across::kKeys, kRows>(scores, place));
    if (!a_.ranges) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const RangeRow ranges = a_.ranges.row(rows_.batch, heads_[r], positions_[r]);
      const uint32_t shown = word_of(ranges, key) >> (2 * (lane_ % 4));
#pragma unroll
      for (int i = 0; i < scores.kPerRow; ++i) {
        if ((shown & (1U << (i / 2 * 8 + i % 2))) == 0) scores.at(r, i) = -kInfinity;
      }
    }
  }

  FA_DEVICE void add_values(const Weights& weights, int stage) {
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      constexpr uint32_t kFp16Ones = 0x3C003C00;
      if (Config::kQuantised) {
        mma<kOperand>(out_.weight_sum, 0, weights, key / 16, kFp16Ones, kFp16Ones);
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        uint32_t stored[2][2];
        read<true>(stage, sizeof(Tile), key, chunk, stored);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          uint32_t v[2][kPacking];
          widen_(stored[c][0], v[0]);
          widen_(stored[c][1], v[1]);
#pragma unroll
          for (int j = 0; j < kPacking; ++j) {
            mma<kOperand>(out_.sums, (chunk + c) * kPacking + j, weights, key / 16, v[0][j],
                          v[1][j]);
          }
        }
      }
    }
  }

  template <int kRows>
  FA_DEVICE void scale_columns(Scores& scores, const float* scales, float factor) const {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      const float scale = scales[i / 2 * 8 + 2 * (lane_ % 4) + i % 2] * factor;
      scores.at(0, i) *= scale;
      if (kRows > 1) scores.at(1, i) *= scale;
    }
  }

  const DecodeParams& params_;
  const Attention& a_;
  WorkerShared<Config>& shared_;
  const TileRows rows_;
  const int key_head_;
  const int lane_;
  const TilePlace<Tile> place_;  // in the first stage
  const Widener<Config::kCache> widen_;
  Walk walk_;
  Loader<Config, kOptions> loader_;
  Queries<Config> queries_;

  Range unmasked_;    // the keys that all rows see
  Range visible_[2];  // those that the lane's rows see
  int positions_[2];  // the lane's rows, in their sequence
  int heads_[2];
  Alibi alibi_[2];
  SoftmaxIn<kUnits> softmax_;
  Output<Config> out_;
  float weight_unit_ = 0;  // stays 0 unless the values have a scale for each token
};

}  // namespace flashattn::gpu::nvidia
