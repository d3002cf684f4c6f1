// The decoding kernel: each wave takes a slab of query rows through its share of the keys, with no
// barrier between waves. docs/rocm-kernels.md explains the schedule.
#pragma once

#include "gpu/decode/scales.cuh"
#include "gpu/decode/segments.cuh"
#include "gpu/decode/steps.cuh"
#include "rocm/mfma/results.cuh"
#include "rocm/mfma/scores.cuh"
#include "rocm/mfma/slab.cuh"
#include "rocm/mfma/softmax.cuh"
#include "rocm/mfma/widen.cuh"

namespace flashattn::rocm {

// A wave's LDS. What it needs only between a job's steps waits here, and not in registers.
template <int kHeadSize>
struct DecodeShared {
  union {
    KeyTile<kHeadSize> keys;
    // Of a quantised cache's channels: the keys' before the steps, and the values' after them.
    struct {
      Quad scales[kHeadSize / 4];
      Quad zeros[kHeadSize / 4];
    } channels;
  };
  Progress progress;
  Segment segment;
  TileRows rows;
  int tile_steps;
  int partial;  // the first row of the tile's partial result, or -1 if the wave has all of it
  bool good;    // false if a key that only other tiles see is on a bad page
};

// kCache is uint8 for all types of 8 bits.
template <Type kCache, int kHeadSize>
class DecodeWorker {
 public:
  FA_DEVICE DecodeWorker(const DecodeParams& params, DecodeShared<kHeadSize>& shared)
      : params_(params),
        shared_(shared),
        sequence_(shared.segment.sequence),
        rows_(shared.rows),
        k_by_token_(kQuantised && params.k_by_token),
        v_by_token_(kQuantised && params.v_by_token),
        value_unit_(v_by_token_) {
    const Attention& a = reread(params).a;
    const TileRows& rows = rows_;
    // With blocks, the split's groups may be smaller than the call's.
    key_head_ = uniform(rows.first_head / a.group());
    featured_ = a.is_featured();
    factor_ = a.scale;
    // Columns past the last row behave as it does, and are not stored.
    const int row = lesser(lane_column(), rows.count - 1);
    row_ = QueryRow::of(sequence_, rows.batch, rows.head(row), rows.token(row) - sequence_.q_start);
    queries_.load(a.q.row<const uint16_t>(rows.batch, rows.token(row), row_.head), a.head_size);
    if constexpr (kQuantised) fold_scales();
  }

  // While one step is computed, the next is on its way into registers, and the pages of the one
  // after that are looked up.
  FA_DEVICE void attend() {
    const DecodeParams& params = reread(params_);
    KeptSteps<kSide> steps(params.a, params.split, shared_.segment, rows_, shared_.tile_steps);
    const int end = uniform(steps.keys().end);
    int key = uniform(steps.key());
    look_up(steps);
    await_loads();
    for (prefetch(steps); key < end;) {
      const int next = uniform(steps.key());
      const Step current = take_step();
      prefetch(steps);
      Quad scores[1] = {multiply_keys(current)};
      add_values(current, weigh(scores, key, current));
      key = next;
    }
  }

  FA_DEVICE void store() {
    const DecodeParams& params = reread(params_);
    const Attention& a = params.a;
    if (met_bad_page_) a.faults->raise(Fault::kPageTable, rows_.batch);
    const bool good = !any_lane(met_bad_page_) && shared_.good;
    if constexpr (kQuantised) stage_scales(a.v_quantisation, v_by_token_, a.value_size);
    const RowTotal total{softmax_.largest, column_sum(softmax_.sum)};
    const float unit = value_unit_.get() / kWeightGain<kOperand>;
    const int row = lane_column();
    if (row >= rows_.count) return;
    store_split_row(params, rows_, row, shared_.partial, total, good, lane_group() == 0,
                    [&](const auto& use) {
                      out_.for_each_quad(a.value_size, [&](int channel, Quad sums) {
                        if constexpr (kQuantised) {
                          sums -= shared_.channels.zeros[channel / 4] * weights_[0];
                          sums *= shared_.channels.scales[channel / 4];
                        }
                        use(channel, sums * unit);
                      });
                    });
  }

 private:
  static constexpr bool kQuantised = is_quantised(kCache);
  // What the matrix cores multiply. fp16 holds every quantised number exactly.
  static constexpr Type kOperand = kQuantised ? Type::kFp16 : kCache;
  static constexpr int kBits = 8 * bytes_of(kCache) / channels_per_element(kCache);
  static constexpr int kPairs = kHeadSize / 32;

  // What stays in registers of the step whose keys are in LDS.
  struct Step {
    Words<4> values[kPairs];
    Quad key_scales;  // these two only if there is one for each token
    Quad value_scales;
  };

  FA_DEVICE void stage_scales(const Quantisation& quantisation, bool by_token, int channels) {
    const float centre = centre_of(reread(params_).a.k.type);
    sync_warp();
#pragma unroll 1
    for (int channel = lane_index(); channel < kHeadSize; channel += kLanes) {
      const ChannelScale own(quantisation, by_token, rows_.batch, key_head_,
                             lesser(channel, channels - 1), centre);
      reinterpret_cast<float*>(shared_.channels.scales)[channel] = own.scale;
      reinterpret_cast<float*>(shared_.channels.zeros)[channel] = own.zero;
    }
    sync_warp();
  }

  // Rewrites the queries as fp16, times the keys' scales and the power of two that puts each row's
  // largest number near 2^14. The keys' zero points go into the products' starting value.
  FA_DEVICE void fold_scales() {
    const Attention& a = reread(params_).a;
    stage_scales(a.k_quantisation, k_by_token_, a.head_size);
    const bool is_bf16 = a.q.type == Type::kBf16;
    const auto place = [](int quad) {
      return Queries<kHeadSize>::first_channel(quad / 2) / 4 + quad % 2;
    };
    Quad scaled[2 * kPairs];
    float largest = 0;
#pragma unroll
    for (int quad = 0; quad < 2 * kPairs; ++quad) {
      const Operand bits = queries_.operand(quad);
      scaled[quad] = (is_bf16 ? unpack_quad<Type::kBf16>(bits) : unpack_quad<Type::kFp16>(bits)) *
                     shared_.channels.scales[place(quad)];
      largest = fmaxf(largest, largest_of(__builtin_elementwise_abs(scaled[quad])));
    }
    const uint32_t exponent = clamped(bit_cast<uint32_t>(column_max(largest)) >> 23, 16U, 254U);
    Quad offset = 0;
#pragma unroll
    for (int quad = 0; quad < 2 * kPairs; ++quad) {
      const Operand bits =
          pack_quad<Type::kFp16>(scaled[quad] * bit_cast<float>((268 - exponent) << 23));
      queries_.set_operand(quad, bits);
      offset += unpack_quad<Type::kFp16>(bits) * shared_.channels.zeros[place(quad)];
    }
    start_ = -column_sum(sum_of(offset));
    factor_ *= bit_cast<float>((exponent - 14) << 23);
  }

  FA_DEVICE void look_up(const KeptSteps<kSide>& steps) {
    place_ =
        KeyPlace::of(reread(params_).a, rows_.batch, sequence_.k_start, steps.key(), steps.keys());
  }

  // Starts to load the step that has been looked up, and looks up the one after it. That comes
  // first, since finding a block waits for all earlier loads.
  FA_DEVICE void prefetch(KeptSteps<kSide>& steps) {
    const KeyPlace place = place_;
    steps.advance();
    look_up(steps);
    const Attention& a = reread(params_).a;
    const bool exists = place.exists(a);
    met_bad_page_ |= place.wanted && !exists;
    next_keys_.load(a, a.k, key_head_, a.head_size, place);
    next_values_.load(a, a.v, key_head_, a.value_size, place);
    if constexpr (kQuantised) {
      const auto load = [&](bool by_token, const Rows& scales) {
        return by_token && exists ? *scales.row<float>(place.slot.page, place.slot.token, key_head_)
                                  : 0.0F;
      };
      next_key_scale_ = load(k_by_token_, a.k_quantisation.scales);
      next_value_scale_ = load(v_by_token_, a.v_quantisation.scales);
    }
  }

  // Frees the registers of the step that has arrived.
  FA_DEVICE Step take_step() {
    Step step;
    const auto take = [&](const Strip<kHeadSize>& keys, const Strip<kHeadSize>& values) {
      shared_.keys.store(keys);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) step.values[pair] = values.transposed(pair);
    };
    await_loads();
    sync_warp();
    if constexpr (kQuantised) {
      with_widening<kBits>(reread(params_).a.k.type, [&](const auto& widen_bytes) {
        take(widen(next_keys_, widen_bytes), widen(next_values_, widen_bytes));
      });
      step.key_scales = k_by_token_ ? of_own_keys(next_key_scale_) : Quad(1);
      step.value_scales = v_by_token_ ? of_own_keys(next_value_scale_) : Quad(1);
    } else {
      take(next_keys_, next_values_);
    }
    sync_warp();
    return step;
  }

  FA_DEVICE Quad multiply_keys(const Step& step) const {
    Quad products = start_;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      queries_.template multiply_keys<kOperand>(pair, shared_.keys.operands(pair), products);
    }
    return kQuantised ? products * step.key_scales : products;
  }

  FA_DEVICE Operand weigh(Quad (&scores)[1], int key, const Step& step) {
    if (featured_) {
      const Attention& a = reread(params_).a;
      scale_and_cap(scores, factor_, a.softcap);
      apply_tables(scores, a, sequence_, row_, key);
    } else {
      scores[0] *= factor_ * kLog2E;
    }
    if (any_lane(key < row_.visible.begin || row_.visible.end < key + kSide)) {
      keep_keys(scores, row_.visible, key);
    }
    float factor = softmax_.absorb(scores);
    if constexpr (kQuantised) {
      Quad scales = step.value_scales;
      factor *= value_unit_.absorb(scales);
      scores[0] *= scales;
      weights_ *= factor;
    }
    out_.rescale(factor);
    return round_weights<kOperand>(scores[0]);
  }

  FA_DEVICE void add_values(const Step& step, Operand weights) {
    constexpr uint32_t kFp16Ones = 0x3C003C00;
    if constexpr (kQuantised) weights_ = multiply<kOperand>(Operand(kFp16Ones), weights, weights_);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      out_.template add<kOperand>(pair, step.values[pair], weights);
    }
  }

  const DecodeParams& params_;
  DecodeShared<kHeadSize>& shared_;
  const Sequence& sequence_;
  const TileRows& rows_;
  const bool k_by_token_;
  const bool v_by_token_;
  int key_head_;
  bool featured_;

  KeyPlace place_;
  bool met_bad_page_ = false;
  Strip<kHeadSize, kBits> next_keys_;
  Strip<kHeadSize, kBits> next_values_;
  float next_key_scale_;  // these two are those of the column's key
  float next_value_scale_;

  QueryRow row_;
  Queries<kHeadSize> queries_;
  float start_ = 0;  // scale * q . k = factor_ * (start_ + queries_ . widened key)
  float factor_;
  Softmax softmax_;
  ValueUnit value_unit_;
  Output<kHeadSize> out_;
  Quad weights_ = 0;  // four times over, their sum as rounded, which multiplies the zero points
};

using DecodeSearch = Segments<Keys::kChunksAndBlocks>;

// Describes the next job of the wave with this index, if it has one.
template <int kHeadSize>
FA_DEVICE bool find_job(const DecodeParams& params, int index, DecodeShared<kHeadSize>& shared) {
  const Attention& a = params.a;
  const Split& split = params.split;
  const int slot = index / split.columns;
  const int column = index % split.columns;
  DecodeSearch search(a, split, slot, column, shared.progress);
  Segment s;
  if (!all_lanes(search.next(s))) return false;
  // A bad page that only another tile of the sequence reads empties this one too.
  const bool good = s.sequence.q_len <= split.tile_tokens || a.kept ||
                    all_lanes(check_pages(a, s.batch, s.sequence, lane_index(), kLanes));
  sync_warp();
  if (lane_index() == 0) {
    const int part = slot - s.parts.first_slot;
    shared.progress = search.progress();
    shared.segment = s;
    shared.rows = split.rows(s.batch, s.sequence, s.tile, column);
    shared.tile_steps = search.tile_steps();
    shared.partial = s.parts.count > 1 ? partial_row(params, s.parts, part, column) : -1;
    shared.good = good;
    if (part > 0) params.partials.shares[index] = {shared.rows, s.parts};
  }
  sync_warp();
  return true;
}

// On a compute unit.
template <int kHeadSize>
inline constexpr int kDecodeBlocks = kHeadSize == 256 ? 1 : 2;

template <Type kCache, int kHeadSize>
__global__ void __launch_bounds__(kThreads, kDecodeBlocks<kHeadSize>)
    decode_kernel(const DecodeParams params) {
  __shared__ Unconstructed<DecodeShared<kHeadSize>> memory[kWaves];
  DecodeShared<kHeadSize>& shared = memory[warp_index()].get();
  // Neighbouring waves take the heads of the same tokens, which lie side by side in most caches.
  const int index = static_cast<int>(blockIdx.x) * kWaves + warp_index();
  const Split& split = params.split;
  if (index >= split.slots * split.columns) return;
  const DecodeSearch search(params.a, split, index / split.columns, index % split.columns);
  if (lane_index() == 0) {
    shared.progress = search.progress();
    if (params.partials.shares != nullptr) params.partials.shares[index].parts.count = 0;
  }
  sync_warp();
  while (find_job(reread(params), index, shared)) {
    DecodeWorker<kCache, kHeadSize> worker(params, shared);
    worker.attend();
    worker.store();
  }
}

}  // namespace flashattn::rocm
