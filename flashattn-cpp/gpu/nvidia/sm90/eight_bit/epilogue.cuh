// The 8-bit epilogue: normalises, scales and stores a warp's 16 rows.
#pragma once

#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/sm90/eight_bit/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Writes the lse and statistics of the lane's row r, and returns what normalises its output.
FA_DEVICE float finish_row(const ForwardParams& params, const Job& job, int warp,
                           const Softmax& softmax, int r) {
  const Attention& a = params.a;
  const bool stores = has_query(job, warp, r) && lane_index() % 4 == 0;
  const int token = job.sequence.q_start + query_of(job, warp, r);
  const float scaled_sum = sum_across<4>(softmax.row_sum[r]);
  const float sum = scaled_sum * (1 / kRowMaxWeight);
  float row_max = softmax.row_max[r];
  if (a.product_offsets.data != nullptr) {
    row_max += params.scale_log2 * *a.product_offsets.row<float>(job.batch, token, job.head);
  }
  const RowEpilogue finished(a, job.head, SoftmaxState::from<Units::kBase2>(row_max, sum));
  finished.store(stores, a, job.batch, token, job.head);
  return sum == 0 ? 0.0F : __fdividef(finished.key_weight, scaled_sum);
}

template <int kChannels>
FA_DEVICE void scale_channels(const Attention& a, const Job& job, Fragment<kChannels>& out) {
  const Rows& scales = a.v_scales.factors;
  const uint32_t* next = scales.row<uint32_t>(job.batch, 0, job.key_head) +
                         lane_index() % 4 * 2 * scales.channel_stride;
#pragma unroll
  for (int i = 0; i < out.kPerRow; ++i) {
    const float scale = __uint_as_float(load_if(i / 2 * 8 < a.value_size, next));
    out.at(0, i) *= scale;
    out.at(1, i) *= scale;
    next += (i % 2 == 0 ? 1 : 7) * scales.channel_stride;
  }
}

template <class Config>
FA_DEVICE void finish_tile(const ForwardParams& params, EightBitShared<Config>& shared, Job& job,
                           int warp, const Softmax& softmax, Fragment<Config::kHeadSize>& out) {
  const Attention& a = params.a;
  const bool careful = uniform(is_careful(a, job)) != 0;
  bool valid = true;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    valid &= !has_query(job, warp, r) || (softmax.row_sum[r] < kLargestSum &&
                                          fabsf(subtrahend(softmax.row_max[r])) < kLargestRowMax);
  }
  if (!careful && !__all_sync(kAllLanes, valid)) {
    job.overflowed = true;
    return;
  }

  const bool by_channel = a.v_scales.factors.channel_stride != 0;
  const float scale = by_channel ? 1 : a.v_scales.at(job.batch, 0, job.key_head);
#pragma unroll
  for (int r = 0; r < 2; ++r) out.scale_row(r, finish_row(params, job, warp, softmax, r) * scale);
  if (by_channel) scale_channels(a, job, out);
  PackedFragment<Config::kHeadSize> rounded;
  if (a.out.type == Type::kBf16) {
    out.template round_into<Type::kBf16>(rounded);
  } else {
    out.template round_into<Type::kFp16>(rounded);
  }

  auto& tile = shared.buffers[warp].out;
  cute::tma_store_wait<0>();
  if (careful) await_stores();  // a rerun's stores must land after the first run's
  __syncwarp();
  tile.write(0, 0, rounded);
  publish_shared_accesses();
  const int first_query = job.first_query + warp * kWarpRows;
  const int token = job.sequence.q_start + first_query;
  const int rows = uniform(job.sequence.q_len - first_query);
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

}  // namespace flashattn::gpu::nvidia::sm90
