// The epilogue of a lane's query.
#pragma once

#include "gpu/amd/mfma/softmax.cuh"
#include "gpu/kernels/decode/results.cuh"

namespace flashattn::gpu::amd {

// A row of the output.
class WholeRow {
 public:
  // One lane of the row `reports`, and writes its lse and its statistics.
  FA_DEVICE WholeRow(const Attention& a, int b, int token, int head, SoftmaxState state,
                     bool reports)
      : row_(a.out.row<uint16_t>(b, token, head)) {
    const RowEpilogue finished(a, head, state);
    factor_ = state.row_sum == 0 ? 0.0F : fast_divide(finished.key_weight, state.row_sum);
    if (reports) finished.store(true, a, b, token, head);
  }

  // Takes four channels' weighted sums.
  FA_DEVICE void store(Type type, int channel, Quad sums) const {
    sums *= factor_;
    *reinterpret_cast<Operand*>(row_ + channel) =
        type == Type::kBf16 ? pack_quad<Type::kBf16>(sums) : pack_quad<Type::kFp16>(sums);
  }

 private:
  uint16_t* row_;
  float factor_;
};

// Writes a split-KV row to the partial result that begins at row `first_partial`, or to the output
// if that is negative. It is `good` unless it met a bad page or index. for_each_quad(use) calls
// use(channel, four weighted sums). `type` is the output's.
template <class ForEachQuad>
FA_DEVICE void store_split_row(const DecodeParams& params, Type type, const TileRows& rows, int row,
                               int first_partial, SoftmaxState state, bool good, bool reports,
                               const ForEachQuad& for_each_quad) {
  const Attention& a = params.a;
  if (first_partial >= 0) {
    const int partial = first_partial + row;
    float* const outputs = params.partials.outputs + int64_t{partial} * a.value_size;
    const float inverse = state.row_sum == 0 ? 0.0F : fast_divide(1.0F, state.row_sum);
    for_each_quad([&](int channel, Quad sums) {
      *reinterpret_cast<Quad*>(outputs + channel) = sums * inverse;
    });
    return store_partial_state(reports, params.partials, partial, state, good);
  }
  const WholeRow whole(a, rows.batch, rows.token(row), rows.head(row),
                       good ? state : SoftmaxState::empty(), reports);
  for_each_quad([&](int channel, Quad sums) { whole.store(type, channel, good ? sums : Quad(0)); });
}

}  // namespace flashattn::gpu::amd
