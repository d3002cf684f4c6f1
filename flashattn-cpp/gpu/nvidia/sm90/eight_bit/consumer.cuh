// The 8-bit main loop of one consumer warpgroup. Blocks are careful or quick as in
// forward/consumer.cuh. See docs/kernels/eight-bit.md for the schedule.
#pragma once

#include "gpu/nvidia/precision.h"
#include "gpu/nvidia/sm90/eight_bit/epilogue.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
class EightBitConsumer {
 public:
  FA_DEVICE EightBitConsumer(const ForwardParams& params, EightBitShared<Config>& shared, int warp)
      : params_(params), a_(params.a), shared_(shared), warp_(warp) {}

  FA_DEVICE void run() {
#pragma unroll 1
    for (uint32_t n = 0;; ++n) {
      const Job::Kind kind = shared_.await_job(n);
      if (kind == Job::kStop) break;
      if (kind == Job::kTile) run_tile(shared_.job(n));
      shared_.release_job(n);
    }
    await_stores();
  }

 private:
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr uint32_t kIntervalBlocks = Config::kIntervalKeys / kBlockKeys;
  using Intervals = typename EightBitShared<Config>::Intervals;

  // A tile's blocks of keys.
  struct Walk {
    Range blocks;  // those that it sees
    int careful_end;
    int unmasked_end;  // blocks from careful_end to here need no mask
    float factors[2];  // for the products of the lane's two queries
  };

  FA_DEVICE void run_tile(Job& job) {
    plan_walk(job);
    query_ring().await(tiles_);
    if constexpr (Config::kQueriesInRegisters) {
      shared_.q[warp_ / 4].read(warp_ % 4 * kWarpRows, queries_);
      wgmma::pin(queries_);
      query_ring().release_to_tma(tiles_);
    } else if (walk_.blocks.size() == 0) {
      query_ring().release(tiles_);
    }
    skip(walk_.blocks.begin - job.blocks.begin);

    Intervals earlier(shared_.buffers[warp_].sums, shared_.softmaxes[warp_]);
    softmax_ = {};
    out_ = {};
    if (walk_.blocks.size() > 0) {
      int block = walk_.blocks.begin;
      if constexpr (Config::kOverlaps) first_step(job, block++);
#pragma unroll 1
      while (block < walk_.blocks.end) {
        step(job, block++, earlier);
        const int end = usual_end(block);
#pragma unroll 1
        while (block < end) usual_step(job, block++);
        __syncwarp();
      }
      if constexpr (Config::kOverlaps) {
        start_output<false>(!begins_interval(block - 1));
        finish_output();
      }
    }
    skip(job.blocks.end - walk_.blocks.end);
    earlier.merge_into(softmax_, out_);
    finish_tile(params_, shared_, job, warp_, softmax_, out_);
    ++tiles_;
  }

  FA_DEVICE void first_step(const Job& job, int block) {
    const Factors<kBlockKeys> factors = factors_of(job, block);
    shared_.k_ring.await(blocks_);
    start_products<false>();
    finish_products<0>(block + 1 == walk_.blocks.end);
    Rescale unused;
    weigh(job, block, factors, unused);
    keep_weights();
  }

  // The step for any block. With kOverlaps, its softmax overlaps the previous block's P V.
  FA_DEVICE void step(const Job& job, int block, Intervals& earlier) {
    const Factors<kBlockKeys> factors = factors_of(job, block);
    const bool ends_interval = begins_interval(block) && block > walk_.blocks.begin;
    start_step<false>(block, block + 1 == walk_.blocks.end);
    const Softmax before = softmax_;
    if (!Config::kOverlaps && ends_interval) earlier.take(before, out_);
    Rescale rescale;
    const bool moved = weigh(job, block, factors, rescale);
    if constexpr (Config::kOverlaps) finish_output();
    if (Config::kOverlaps && ends_interval) {
      earlier.take(before, out_);
    } else if (moved) {
      rescale.apply(out_);
    }
    finish_step<false>(!begins_interval(block));
  }

  // The fast path for most blocks. It has few branches: each costs as much as 20 instructions.
  FA_DEVICE void usual_step(const Job& job, int block) {
    const Factors<kBlockKeys> factors = factors_of(job, block);
    start_step<true>(block, false);
    const bool wrong =
        out_of_range(exponentiate(softmax_, products_, factors, shifts_of(softmax_)), false);
    if (wrong) {
      const Rescale rescale = correct_row_max(softmax_, products_, false);
      if constexpr (Config::kOverlaps) wgmma::finish<0>(out_);
      rescale.apply(out_);
    }
    if constexpr (Config::kOverlaps) finish_output();
    finish_step<true>(true);
  }

  // The end of the usual steps from `block` on. They have no e5m2, are neither careful nor masked,
  // and neither begin an interval nor end the walk.
  FA_DEVICE int usual_end(int block) const {
    const bool usual_types =
        a_.v.type != Type::kE5m2 && a_.q.type != Type::kE5m2 && a_.k.type != Type::kE5m2;
    // An unsigned remainder of a negative number is right only for a power of two.
    static_assert((kIntervalBlocks & (kIntervalBlocks - 1)) == 0);
    const int interval_end = block + (walk_.blocks.begin - block) % kIntervalBlocks;
    return usual_types && block >= walk_.careful_end
               ? lesser(interval_end, lesser(walk_.unmasked_end, walk_.blocks.end - 1))
               : block;
  }

  template <bool kUsual>
  FA_DEVICE void start_step(int block, bool last) {
    shared_.k_ring.await(blocks_);
    if constexpr (Config::kOverlaps) shared_.v_ring.await(blocks_ - 1);
    start_products<kUsual>();
    if constexpr (Config::kOverlaps) start_output<kUsual, true>(!begins_interval(block - 1));
    finish_products<Config::kOverlaps>(last);
  }

  template <bool kUsual>
  FA_DEVICE void finish_step(bool accumulate) {
    keep_weights();
    if constexpr (!Config::kOverlaps) {
      start_output<kUsual>(accumulate);
      finish_output();
    }
  }

  FA_DEVICE bool begins_interval(int block) const {
    return (block - walk_.blocks.begin) % kIntervalBlocks == 0;
  }

  // A block's softmax. Returns whether to rescale the output. Only careful blocks find their
  // maximum first; the others correct row_max afterwards if they must.
  FA_DEVICE bool weigh(const Job& job, int block, Factors<kBlockKeys> factors, Rescale& rescale) {
    const bool begins = begins_interval(block);
    const bool careful = block < walk_.careful_end;
    if (begins) softmax_.row_sum[0] = softmax_.row_sum[1] = 0;
    float2 shifts = shifts_of(softmax_);
    if (careful || block >= walk_.unmasked_end) {
      factors.apply(products_);
      mask(job, block * kBlockKeys);
      if (careful) {
        if (begins) softmax_ = {};
        rescale = subtract_maxima(softmax_, products_);
        shifts = {kLog2RowMaxWeight, kLog2RowMaxWeight};
      }
    }
    if (!out_of_range(exponentiate(softmax_, products_, factors, shifts), begins) || careful)
      return careful;
    rescale = correct_row_max(softmax_, products_, begins);
    return true;
  }

  FA_DEVICE void mask(const Job& job, int key) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = job.sequence.keys_of(query_of(job, warp_, r));
      products_.keep_columns(r, {keys.begin - key, keys.end - key});
    }
  }

  template <bool kUsual>
  FA_DEVICE void start_products() {
    const auto keys = wgmma::rows_of(shared_.k[shared_.k_ring.stage(blocks_)]);
    if constexpr (Config::kQueriesInRegisters) {
      wgmma::start_keys<kHeadSize, kUsual>(sums(), queries_, keys, a_);
    } else {
      wgmma::start_keys<kHeadSize, kUsual>(sums(), wgmma::rows_of(shared_.q[warp_ / 4]), keys, a_);
    }
  }

  template <int kLater>
  FA_DEVICE void finish_products(bool last) {
    wgmma::finish<kLater>(sums());
    shared_.k_ring.release(blocks_);
    if (!Config::kQueriesInRegisters && last) query_ring().release(tiles_);
    if constexpr (Config::kIntegers) {
#pragma unroll
      for (int i = 0; i < kBlockKeys / 2; ++i) products_.x[i] = __int2float_rn(integers_.x[i]);
    }
  }

  FA_DEVICE void keep_weights() {
    round_weights(products_, weights_);
    wgmma::pin(weights_);
    ++blocks_;
  }

  // O += P V, for the block of the last keep_weights.
  template <bool kUsual, bool kAwaited = false>
  FA_DEVICE void start_output(bool accumulate) {
    if (!kAwaited) shared_.v_ring.await(blocks_ - 1);
    wgmma::start_values(out_, weights_, shared_.v[shared_.v_ring.stage(blocks_ - 1)],
                        kUsual ? Type::kE4m3 : a_.v.type, accumulate);
  }

  FA_DEVICE void finish_output() {
    wgmma::finish<0>(out_);
    shared_.v_ring.release(blocks_ - 1);
  }

  FA_DEVICE void skip(int blocks) {
#pragma unroll 1
    for (int i = uniform(blocks); i > 0; --i) shared_.skip_block(blocks_++);
    __syncwarp();
  }

  FA_DEVICE void plan_walk(const Job& job) {
    const Sequence sequence = job.sequence;
    const int first = job.first_query + warp_ / 4 * kWarpgroupRows;
    const Range queries{lesser(first, sequence.q_len - 1),
                        lesser(first + kWarpgroupRows, sequence.q_len)};
    const Range keys = sequence.keys_of_any(queries);
    const Range blocks = first < sequence.q_len && keys.size() > 0
                             ? blocks_of<kBlockKeys>(keys)
                             : Range{job.blocks.begin, job.blocks.begin};
    walk_ = {{uniform(blocks.begin), uniform(blocks.end)}};
    if (walk_.blocks.size() == 0) return;
    const int origin = scale_origin(a_, a_.q_scales, sequence.q_start);
    const float factor =
        params_.scale_log2 *
        (keys_have_block_scales() ? 1 : a_.k_scales.at(job.batch, 0, job.key_head));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // A row past the end holds garbage, which must not affect the warp's votes.
      const float scale = a_.q_scales.at(job.batch, origin + query_of(job, warp_, r), job.head);
      walk_.factors[r] = has_query(job, warp_, r) ? factor * scale : 0;
    }
    const Range unmasked = sequence.keys_of_all(queries);
    walk_.careful_end = uniform(is_careful(a_, job) ? blocks.end : unmasked.begin / kBlockKeys + 1);
    walk_.unmasked_end = uniform(unmasked.end / kBlockKeys);
  }

  FA_DEVICE bool keys_have_block_scales() const { return a_.k_scales.factors.token_stride != 0; }

  FA_DEVICE Factors<kBlockKeys> factors_of(const Job& job, int block) const {
    Factors<kBlockKeys> factors;
#pragma unroll
    for (int i = 0; i < kBlockKeys / 64; ++i) factors.keys[i] = 1;
    factors.rows[0] = walk_.factors[0];
    factors.rows[1] = walk_.factors[1];
    if (!keys_have_block_scales()) return factors;
    const BlockScales& scales = a_.k_scales;
    const int origin = scale_origin(a_, scales, job.sequence.k_start);
    const float* first = scales.factors.row<float>(job.batch, 0, job.key_head);
#pragma unroll
    for (int i = 0; i < kBlockKeys / 64; ++i) {
      const int key = lesser(block * kBlockKeys + 64 * i, job.sequence.k_len - 1);
      factors.keys[i] = __ldg(first + (origin + key) / scales.block * scales.factors.token_stride);
    }
    return factors;
  }

  FA_DEVICE auto& sums() {
    if constexpr (Config::kIntegers) {
      return integers_;
    } else {
      return products_;
    }
  }

  FA_DEVICE auto& query_ring() { return shared_.q_ring[warp_ / 4]; }

  const ForwardParams& params_;
  const Attention& a_;
  EightBitShared<Config>& shared_;
  const int warp_;

  // Positions in the rings.
  uint32_t tiles_ = 0;
  uint32_t blocks_ = 0;

  Walk walk_;
  Softmax softmax_;
  PackedFragment<Config::kKeyRowBytes / 2> queries_;
  PackedFragment<2 * kBlockKeys> integers_;  // has a register for each product
  Fragment<kBlockKeys> products_;
  PackedFragment<kBlockKeys / 2> weights_;
  Fragment<kHeadSize> out_;
};

}  // namespace flashattn::gpu::nvidia::sm90
