// Where a tile's rows go: to the output, or to the partial results of a tile that was cut.
#pragma once

#include <cstddef>

#include "gpu/decode/split_call.h"
#include "gpu/launch.cuh"
#include "gpu/scores.cuh"

namespace flashattn::gpu {

// In place of a log2 sum, which is never this: the row met a bad page, and so counts as empty.
inline constexpr float kSpoiled = kInfinity;

FA_DEVICE void prefetch_plain_parameters(const DecodeParams& params) {
  constexpr size_t kBytes = offsetof(DecodeParams, a) + offsetof(Attention, faults);
  prefetch_parameters(reinterpret_cast<const uint32_t (&)[kBytes / 4]>(params));
}

// The index of row 0 of a part's result.
FA_DEVICE int partial_row(const DecodeParams& params, Parts parts, int part, int column) {
  const Partials& partials = params.partials;
  const int worker = (parts.first_slot + part) * params.split.columns + column;
  return (worker * partials.per_worker + (part == 0 ? partials.per_worker - 1 : 0)) * partials.rows;
}

// Writes four channels of a finished row, and with the first four its lse.
FA_DEVICE void store_result(const Attention& a, const TileRows& rows, int row, int channel,
                            float4 x, float log2_sum) {
  if (log2_sum == kSpoiled) {
    x = {};
    log2_sum = -kInfinity;
  }
  const int token = rows.token(row);
  const int head = rows.head(row);
  const WithSink softmax(a, head, log2_sum);
  const auto round = [&](float low, float high) {
    return a.out.type == Type::kBf16 ? pack<Type::kBf16>(low * softmax.share, high * softmax.share)
                                     : pack<Type::kFp16>(low * softmax.share, high * softmax.share);
  };
  auto* target = static_cast<uint16_t*>(a.out.data) + a.out.offset(rows.batch, token, head);
  *reinterpret_cast<uint2*>(target + channel) = {round(x.x, x.y), round(x.z, x.w)};
  if (channel == 0 && a.lse.data != nullptr) {
    static_cast<float*>(a.lse.data)[a.lse.offset(rows.batch, token, head)] = softmax.lse;
  }
}

// Writes a finished row's row_max and row_sum, if they are wanted. It is `good` unless it met a bad
// page.
FA_DEVICE void store_statistics(const Attention& a, const TileRows& rows, int row, float largest,
                                float sum, bool good) {
  store_statistics(a.row_max.data != nullptr, a, rows.batch, rows.token(row), rows.head(row),
                   good ? largest : -kInfinity, good ? sum : 0);
}

}  // namespace flashattn::gpu
