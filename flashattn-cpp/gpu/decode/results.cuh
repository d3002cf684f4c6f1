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

// A finished row's place in the output.
class ResultRow {
 public:
  FA_DEVICE ResultRow(const Attention& a, const TileRows& rows, int row, float log2_sum)
      : a_(a),
        is_spoiled_(log2_sum == kSpoiled),
        softmax_(a, rows.head(row), is_spoiled_ ? -kInfinity : log2_sum),
        out_(a.out.row<uint16_t>(rows.batch, rows.token(row), rows.head(row))),
        lse_(a.lse.offset(rows.batch, rows.token(row), rows.head(row))) {}

  // Takes four channels, normalised over the keys.
  FA_DEVICE void store(bool wanted, int channel, float4 x) const {
    const uint2 pairs{round(x.x, x.y), round(x.z, x.w)};
    if (wanted) *reinterpret_cast<uint2*>(out_ + channel) = pairs;
  }

  FA_DEVICE void store_lse(bool wanted) const {
    if (a_.lse.data != nullptr)
      store_if(wanted, static_cast<float*>(a_.lse.data) + lse_, softmax_.lse);
  }

 private:
  FA_DEVICE uint32_t round(float low, float high) const {
    const uint32_t bf16 = pack<Type::kBf16>(low * softmax_.share, high * softmax_.share);
    const uint32_t fp16 = pack<Type::kFp16>(low * softmax_.share, high * softmax_.share);
    return is_spoiled_ ? 0 : a_.out.type == Type::kBf16 ? bf16 : fp16;
  }

  const Attention& a_;
  const bool is_spoiled_;
  const WithSink softmax_;
  uint16_t* const out_;
  const int64_t lse_;
};

// Writes a finished row's row_max and row_sum, if they are wanted. It is `good` unless it met a bad
// page.
FA_DEVICE void store_statistics(const Attention& a, const TileRows& rows, int row, float largest,
                                float sum, bool good) {
  store_statistics(a.row_max.data != nullptr, a, rows.batch, rows.token(row), rows.head(row),
                   good ? largest : -kInfinity, good ? sum : 0);
}

}  // namespace flashattn::gpu
