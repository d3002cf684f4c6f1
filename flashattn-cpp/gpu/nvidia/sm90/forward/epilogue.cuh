// The epilogue: normalises and stores a warp's 16 rows, and checks for overflow.
#pragma once

#include "gpu/nvidia/output.cuh"
#include "gpu/nvidia/sm90/forward/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A tile that `was_careful` in all of its steps needs no rerun.
template <class Config>
FA_DEVICE void store_query_rows(const ForwardParams& params, ForwardShared<Config>& shared,
                                Job& job, int warp, const SoftmaxIn<Config::kUnits>& softmax,
                                Fragment<Config::kValueSize>& out, bool was_careful) {
  const Attention& a = params.a;
  const QueryRange own = warp_rows<Config>(job, warp);
  const int head = own.head;
  const int first_token = job.sequence.q_start + own.first_query;
  const int rows = uniform(job.sequence.q_len - own.first_query);
  const bool careful = uniform(job.careful) != 0;
  const int row = fragment_row(0);
  const bool exists[2] = {row < rows, row + 8 < rows};

  SoftmaxState states[2];
  float inverse[2];
  uint32_t residue[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    states[r] = softmax.state(r);
    inverse[r] = states[r].row_sum == 0 ? 0.0F : __fdividef(1, states[r].row_sum);
    if constexpr (Config::kFeatured) inverse[r] *= a.dropout.gain;
    residue[r] = first_residue(softmax.row_max[r], states[r].row_sum,
                               Config::kFusesScale ? kLargestFusedRowMax : kLargestRowMax);
  }
  if (Config::kAllOptions || a.lse.data != nullptr || a.sinks) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowEpilogue finished(a, head, states[r]);
      inverse[r] *= finished.key_weight;
      finished.store<Config::kAllOptions>(exists[r] && lane_index() % 4 == 0, a, job.batch,
                                          first_token + row + 8 * r, head);
    }
  }

  constexpr bool kStagesOutput = Config::kStagedOutput && !Config::kStagesBias;
  if (kStagesOutput && rows >= kWarpRows) {
    if constexpr (kStagesOutput) {
      // A rerun's stores must land after the first run's.
      if (careful && !params.always_careful) await_stores();
      round_output<Config::kType>(out, inverse, residue, [&](int column, const auto& piece) {
        const int staged = column % Config::kStagedColumns;
        if (staged == 0) {
          cute::tma_store_wait<0>();
          __syncwarp();
        }
        shared.staging[warp].out.write(0, staged, piece);
        if (staged + kPieceColumns < lesser(Config::kStagedColumns, Config::kValueSize)) return;
        publish_shared_accesses();
        if (cute::elect_one_sync()) {
          store_tile(shared.staging[warp].out, params.out,
                     Corner(a.out, job.batch, first_token, head, column - staged));
        }
        __syncwarp();
      });
    }
  } else {
    auto* target =
        static_cast<uint16_t*>(a.out.data) + a.out.offset(job.batch, first_token + row, head);
    round_output<Config::kType>(out, inverse, residue, [&](int column, const auto& piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        store_row(piece, r, target + 8 * r * a.out.token_stride + column,
                  exists[r] ? a.value_size - column : 0);
      }
    });
  }

  const uint32_t overflow = (exists[0] ? residue[0] : 0) | (exists[1] ? residue[1] : 0);
  if (__any_sync(kAllLanes, overflow != 0 && !careful && !was_careful)) job.overflowed = true;
}

}  // namespace flashattn::gpu::nvidia::sm90
