// The epilogue of chunks: 16 rows of a tile go to the output, or to their slots.
#pragma once

#include "gpu/nvidia/chunk/tile.cuh"
#include "gpu/nvidia/output.cuh"

namespace flashattn::gpu::nvidia {

// Quick steps may leave a row_sum so large that the merge's products would overflow.
FA_DEVICE SoftmaxState with_small_sum(SoftmaxState state) {
  if (!(state.row_sum > 0x1p32F)) return state;
  return {fmaf(fast_log2(state.row_sum), kLn2, state.row_max), 1};
}

// Returns whether one of this lane's rows has overflowed.
template <Type kType, Units kUnits, int kColumns>
FA_DEVICE bool store_chunk_rows(const ChunkParams& params, const ChunkTile& tile, int first_row,
                                const SoftmaxIn<kUnits>& softmax, Fragment<kColumns>& out) {
  const Attention& a = params.a;
  const int first_slot = uniform(tile.first_slot);
  float inverse[2];
  uint32_t residue[2];
  uint16_t* target[2];
  bool exists[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const PackedRow row = tile.row(params, first_row + fragment_row(r));
    const SoftmaxState state = softmax.state(r);
    const bool reports = row.exists && lane_index() % 4 == 0;
    exists[r] = row.exists;
    inverse[r] = state.normaliser();
    residue[r] = first_residue(softmax.row_max[r], state.row_sum);
    if (first_slot >= 0) {
      const int64_t index = int64_t{first_slot + row.query} * a.q_heads + row.head;
      const SoftmaxState part = with_small_sum(state);
      target[r] = params.plan.outputs + index * a.value_size;
      store_if(reports, &params.plan.states[index].row_max, part.row_max);
      store_if(reports, &params.plan.states[index].row_sum, part.row_sum);
    } else {
      const int token = tile.sequence.q_start + row.query;
      const RowEpilogue finished(a, row.head, state);
      target[r] = a.out.row<uint16_t>(tile.batch, token, row.head);
      inverse[r] *= finished.key_weight;
      finished.store<kUnits == Units::kNatural>(reports, a, tile.batch, token, row.head);
    }
  }
  round_output<kType>(out, inverse, residue, [&](int column, const auto& piece) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      store_row(piece, r, target[r] + column, exists[r] ? a.value_size - column : 0);
  });
  return ((exists[0] ? residue[0] : 0) | (exists[1] ? residue[1] : 0)) != 0;
}

}  // namespace flashattn::gpu::nvidia
