// The 8-bit epilogue: merges the intervals, and normalises, scales and stores a warp's 16 rows.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/precision.h"
#include "gpu/nvidia/sm90/eight_bit/shared.cuh"
#include "gpu/nvidia/sm90/eight_bit/weights.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Writes a row's lse and statistics if it `exists`, and returns what normalises its output.
FA_DEVICE float finish_row(const ForwardParams& params, const Job& job, int query, bool exists,
                           float row_max, float lane_sum, const float& offset) {
  const Attention& a = params.a;
  const float sum = sum_across<4>(lane_sum);
  const float inverse = sum == 0 ? 0.0F : __fdividef(1, sum);
  if (!needs_row_state(a)) return inverse;
  const int token = job.sequence.q_start + query;
  if (is_from_precision(a)) row_max += params.scale_log2 * offset;
  const RowEpilogue finished(a, job.head,
                             SoftmaxState::from<Units::kBase2>(row_max, sum * (1 / kRowMaxWeight)));
  finished.store(exists && lane_index() % 4 == 0, a, job.batch, token, job.head);
  return inverse * finished.key_weight;
}

// Lane l has the scales of v's channels l, l + 32 and so on.
template <int kChannels>
class ValueScales {
 public:
  FA_DEVICE ValueScales(const Attention& a, const Job& job) {
    const Rows& all = a.v_scales.factors;
    const float* own =
        all.row<float>(job.batch, 0, job.key_head) + lane_index() * all.channel_stride;
#pragma unroll
    for (int i = 0; i < kChannels / kLanes; ++i, own += kLanes * all.channel_stride) {
      const bool exists = all.data != nullptr && i * kLanes + lane_index() < a.value_size;
      scales_[i] = exists ? __ldg(own) : 1;
    }
  }

  FA_DEVICE void apply(Fragment<kChannels>& out) const {
#pragma unroll
    for (int i = 0; i < out.kPerRow; ++i) {
      const int channel = i / 2 * 8 + i % 2;
      const float scale = __shfl_sync(kAllLanes, scales_[channel / kLanes],
                                      channel % kLanes + lane_index() % 4 * 2);
      out.at(0, i) *= scale;
      out.at(1, i) *= scale;
    }
  }

 private:
  float scales_[kChannels / kLanes];
};

template <class Config>
FA_DEVICE void store_rows(const ForwardParams& params, EightBitShared<Config>& shared,
                          const Job& job, int warp, int rows,
                          const Fragment<Config::kHeadSize>& out) {
  const Attention& a = params.a;
  PackedFragment<Config::kHeadSize> rounded;
  if (a.out.type == Type::kBf16) {
    out.template round_into<Type::kBf16>(rounded);
  } else {
    out.template round_into<Type::kFp16>(rounded);
  }
  auto& tile = shared.buffers[warp].out;
  cute::tma_store_wait<0>();
  if (uniform(job.careful) != 0) await_stores();  // a rerun's stores must land after the first's
  __syncwarp();
  tile.write(0, 0, rounded);
  publish_shared_accesses();
  const int token = job.sequence.q_start + job.first_query + warp * kWarpRows;
  if (rows >= kWarpRows) {
    if (cute::elect_one_sync())
      store_tile(tile, params.out, Corner(a.out, job.batch, token, job.head));
  } else {
    const int group = lane_index();
    uint16_t* target = a.out.row<uint16_t>(job.batch, token, job.head) + 8 * group;
#pragma unroll 1
    for (int row = 0; row < rows; ++row, target += a.out.token_stride) {
      store_if(8 * group < a.value_size, target,
               reinterpret_cast<uint4&>(tile.at(row, group % (Config::kHeadSize / 8))));
    }
  }
  __syncwarp();
}

template <class Config>
FA_DEVICE void finish_tile(const ForwardParams& params, EightBitShared<Config>& shared, Job& job,
                           int warp, const EarlierIntervals<Config::kHeadSize>& earlier,
                           Softmax& softmax, Fragment<Config::kHeadSize>& out) {
  const Attention& a = params.a;
  const int rows = uniform(queries_of(params, job).size() - warp * kWarpRows);
  if (rows <= 0) return;
  const ValueScales<Config::kHeadSize> scales(a, job);
  IntervalShares shares = earlier.merge(softmax);
  bool valid = true;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    valid &= fragment_row(r) >= rows || (softmax.row_sum[r] < kLargestSum &&
                                         fabsf(subtrahend(softmax.row_max[r])) < kLargestRowMax);
  }
  if (!all_lanes(valid || is_careful(a, job))) {
    job.overflowed = true;
    return;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = warp * kWarpRows + fragment_row(r);
    const float factor =
        finish_row(params, job, job.first_query + row, fragment_row(r) < rows, softmax.row_max[r],
                   softmax.row_sum[r], shared.query_terms[row]);
    shares.own[r] *= factor;
    shares.earlier[r] *= factor;
  }
  earlier.add_to(out, shares);
  scales.apply(out);
  store_rows(params, shared, job, warp, rows, out);
}

}  // namespace flashattn::gpu::nvidia::sm90
