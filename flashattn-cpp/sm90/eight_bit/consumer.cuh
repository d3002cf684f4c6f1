// The 8-bit kernel's main loop: a warpgroup takes its 64 queries of each tile through the keys. Its
// softmax takes as long as its products, and overlaps those of the other warpgroups.
#pragma once

#include "cuda/precision.h"
#include "cuda/scores.cuh"
#include "sm90/eight_bit/eight_bit.h"
#include "sm90/eight_bit/products.cuh"
#include "sm90/eight_bit/segments.cuh"
#include "sm90/forward/feed.cuh"

namespace flashattn::sm90 {

template <class Config>
struct EightBitShared : Feed<Config> {
  wgmma::ValueSlabs<Config::kBlockKeys, Config::kHeadSize> v[Config::kStages];
  typename EarlierSegments<Config::kHeadSize>::Buffer segments[Config::kConsumerWarps];
};

template <class Config>
class EightBitConsumer {
 public:
  // `warp` counts the block's consumer warps.
  FA_DEVICE EightBitConsumer(const ForwardParams& params, EightBitShared<Config>& shared, int warp)
      : params_(params), a_(params.a), shared_(shared), warp_(warp) {}

  FA_DEVICE void run() {
#pragma unroll 1
    for (uint32_t n = 0;; ++n) {
      const Job::Kind kind = shared_.await_job(n);
      if (kind == Job::kStop) return;
      if (kind == Job::kTile) run_tile(shared_.job(n));
      shared_.release_job(n);
    }
  }

 private:
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr uint32_t kSegmentBlocks = Config::kSegmentKeys / kBlockKeys;
  using Products = cuda::Fragment<kBlockKeys>;
  using Output = cuda::Fragment<kHeadSize>;

  // The warpgroup's way through a tile.
  struct Walk {
    Range blocks;      // those that it sees
    Range plain;       // the keys that all of its queries see; none if a factor is negative
    float factors[2];  // for the products of the lane's two queries
  };

  FA_DEVICE void run_tile(const Job& job) {
    const Walk walk = plan_walk(job);
    auto& query_ring = shared_.q_ring[warp_ / 4];
    query_ring.await(tiles_);
    if constexpr (Config::kQueriesInRegisters) {
      shared_.q[warp_ / 4].read(warp_ % 4 * cuda::kWarpRows, queries_);
      wgmma::pin(queries_);
    }
    if (Config::kQueriesInRegisters || walk.blocks.size() == 0) query_ring.release(tiles_);
    skip(walk.blocks.begin - job.blocks.begin);

    EarlierSegments<kHeadSize> earlier(shared_.segments[warp_]);
    cuda::Softmax softmax;
    Output out{};
#pragma unroll 1
    for (int block = walk.blocks.begin; block < walk.blocks.end; ++block, ++blocks_) {
      const int key = block * kBlockKeys;
      const bool begins_segment = (block - walk.blocks.begin) % kSegmentBlocks == 0;
      if (begins_segment && block > walk.blocks.begin) earlier.take(softmax, out);

      float key_scales[kBlockKeys / 64];
      read_key_scales(job, key, key_scales);
      Products products;
      multiply_keys(products);
      if (!Config::kQueriesInRegisters && block + 1 == walk.blocks.end) query_ring.release(tiles_);

      cuda::PackedFragment<kBlockKeys / 2> weights;
      const Factors<kBlockKeys> factors = prepare(products, job, walk, key, key_scales);
      absorb(softmax, products, factors, weights).apply(out);

      shared_.v_ring.await(blocks_);
      wgmma::multiply_values(out, weights, shared_.v[shared_.v_ring.stage(blocks_)], a_.v.type,
                             !begins_segment);
      shared_.v_ring.release(blocks_);
    }
    __syncwarp();
    earlier.merge_into(softmax, out);
    finish_tile(job, softmax, out);
    skip(job.blocks.end - walk.blocks.end);
    ++tiles_;
  }

  FA_DEVICE Walk plan_walk(const Job& job) const {
    const Sequence sequence = job.sequence;
    const int first = job.first_query + warp_ / 4 * kWarpgroupRows;
    const Range queries{lesser(first, sequence.q_len - 1),
                        lesser(first + kWarpgroupRows, sequence.q_len)};
    const Range keys = sequence.keys_of_any(queries);
    const Range blocks = first < sequence.q_len && keys.size() > 0
                             ? blocks_of<kBlockKeys>(keys)
                             : Range{job.blocks.begin, job.blocks.begin};
    float factors[2] = {};
    if (blocks.size() > 0) {
      const int origin = cuda::scale_origin(a_, a_.q_scales, sequence.q_start);
      const float factor =
          params_.scale_log2 *
          (keys_have_block_scales() ? 1 : a_.k_scales.at(job.batch, 0, job.key_head));
#pragma unroll
      for (int r = 0; r < 2; ++r)
        factors[r] = factor * a_.q_scales.at(job.batch, origin + query_of(job, r), job.head);
    }
    const bool positive = __all_sync(cuda::kAllLanes, factors[0] >= 0 && factors[1] >= 0);
    const Range plain = sequence.keys_of_all(queries);
    return {{cuda::uniform(blocks.begin), cuda::uniform(blocks.end)},
            {cuda::uniform(plain.begin), cuda::uniform(positive ? plain.end : 0)},
            {factors[0], factors[1]}};
  }

  // Rows past the last query behave as it does, and are not stored.
  FA_DEVICE int query_of(const Job& job, int r) const {
    return lesser(job.first_query + warp_ * cuda::kWarpRows + cuda::fragment_row(r),
                  job.sequence.q_len - 1);
  }

  FA_DEVICE bool keys_have_block_scales() const { return a_.k_scales.factors.token_stride != 0; }

  // A scale for the whole sequence is in the walk's factors instead.
  FA_DEVICE void read_key_scales(const Job& job, int key, float (&scales)[kBlockKeys / 64]) const {
#pragma unroll
    for (int i = 0; i < kBlockKeys / 64; ++i) scales[i] = 1;
    if (!keys_have_block_scales()) return;
    const Rows& factors = a_.k_scales.factors;
    const int origin = cuda::scale_origin(a_, a_.k_scales, job.sequence.k_start);
    const float* first = address<float>(factors, job.batch, 0, job.key_head);
#pragma unroll
    for (int i = 0; i < kBlockKeys / 64; ++i) {
      scales[i] = __ldg(first + (origin + lesser(key + 64 * i, job.sequence.k_len - 1)) /
                                    a_.k_scales.block * factors.token_stride);
    }
  }

  FA_DEVICE void skip(int blocks) {
#pragma unroll 1
    for (int i = cuda::uniform(blocks); i > 0; --i) shared_.skip_block(blocks_++);
    __syncwarp();
  }

  FA_DEVICE void multiply_keys(Products& products) {
    shared_.k_ring.await(blocks_);
    const auto keys = wgmma::rows_of(shared_.k[shared_.k_ring.stage(blocks_)]);
    if constexpr (Config::kQueriesInRegisters) {
      wgmma::multiply_keys<kHeadSize>(products, queries_, a_.q.type, keys, a_.k.type);
    } else {
      const auto queries = wgmma::rows_of(shared_.q[warp_ / 4]);
      wgmma::multiply_keys<kHeadSize>(products, queries, a_.q.type, keys, a_.k.type);
    }
    shared_.k_ring.release(blocks_);
  }

  // Returns the factors that are still to be applied, none of them negative.
  FA_DEVICE Factors<kBlockKeys> prepare(Products& products, const Job& job, const Walk& walk,
                                        int key, const float (&key_scales)[kBlockKeys / 64]) const {
    Factors<kBlockKeys> factors;
    bool plain = walk.plain.begin <= key && key + kBlockKeys <= walk.plain.end;
#pragma unroll
    for (int i = 0; i < kBlockKeys / 64; ++i) {
      plain &= key_scales[i] >= 0;
#pragma unroll
      for (int r = 0; r < 2; ++r) factors.x[r][i] = walk.factors[r] * key_scales[i];
    }
    if (__all_sync(cuda::kAllLanes, plain)) return factors;
    factors.apply(products);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = job.sequence.keys_of(query_of(job, r));
      products.keep_columns(r, {keys.begin - key, keys.end - key});
    }
    return factors;
  }

  template <class Element>
  FA_DEVICE static Element* address(const Rows& t, int b, int token, int head) {
    return static_cast<Element*>(t.data) + t.offset(b, token, head);
  }

  FA_DEVICE void finish_tile(const Job& job, const cuda::Softmax& softmax, Output& out) const {
    const int first_query = job.first_query + warp_ * cuda::kWarpRows;
    const int rows = job.sequence.q_len - first_query;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = job.sequence.q_start + query_of(job, r);
      const bool stores = cuda::fragment_row(r) < rows && cuda::lane_index() % 4 == 0;
      const float lifted_sum = cuda::sum_across<4>(softmax.sum[r]);
      const float sum = lifted_sum * exp2f(-kWeightLift);
      float top = softmax.reference[r];
      if (a_.product_offsets.data != nullptr) {
        top += params_.scale_log2 * *address<float>(a_.product_offsets, job.batch, token, job.head);
      }
      const cuda::WithSink total(a_, job.head, top + __log2f(sum));
      cuda::store_if(stores && a_.lse.data != nullptr,
                     address<float>(a_.lse, job.batch, token, job.head), total.lse);
      if (a_.row_max.data != nullptr) {
        cuda::store_statistics(stores, a_, job.batch, token, job.head, top, sum);
      }
      out.scale_row(r, sum == 0 ? 0.0F : __fdividef(total.share, lifted_sum));
    }

    float scale = 1;
    if (a_.v_scales.factors.channel_stride == 0) {
      scale = a_.v_scales.at(job.batch, 0, job.key_head);
    } else {
      const Rows& scales = a_.v_scales.factors;
      const int column = cuda::lane_index() % 4 * 2;
      const uint32_t* next =
          address<uint32_t>(scales, job.batch, 0, job.key_head) + column * scales.channel_stride;
#pragma unroll
      for (int i = 0; i < out.kPerRow; ++i) {
        const float own = __uint_as_float(cuda::load_if(i / 2 * 8 < a_.value_size, next));
        out.at(0, i) *= own;
        out.at(1, i) *= own;
        next += (i % 2 == 0 ? 1 : 7) * scales.channel_stride;
      }
    }
    uint16_t* first =
        address<uint16_t>(a_.out, job.batch, job.sequence.q_start + first_query, job.head);
    if (a_.out.type == Type::kBf16) {
      cuda::store_fragment<Type::kBf16>(out, scale, first, a_.out.token_stride, rows,
                                        a_.value_size);
    } else {
      cuda::store_fragment<Type::kFp16>(out, scale, first, a_.out.token_stride, rows,
                                        a_.value_size);
    }
  }

  const ForwardParams& params_;
  const Attention& a_;
  EightBitShared<Config>& shared_;
  const int warp_;

  // Positions in the rings.
  uint32_t tiles_ = 0;
  uint32_t blocks_ = 0;

  cuda::PackedFragment<Config::kKeyRowBytes / 2> queries_;
};

}  // namespace flashattn::sm90
