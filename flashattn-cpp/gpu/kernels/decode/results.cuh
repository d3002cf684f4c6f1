// Decoding's epilogue: rows go to the output, or to a partial result if their tile was split.
#pragma once

#include <cfloat>
#include <cstddef>

#include "gpu/device/launch.cuh"
#include "gpu/kernels/decode/split_call.h"
#include "gpu/math/epilogue.cuh"

namespace flashattn::gpu {

// Stored as a part's row_max if the row met a bad page. The merged row then counts as empty.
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

// Writes the state of a part's row, which is `good` unless it met a bad page.
FA_DEVICE void store_partial_state(bool wanted, const Partials& partials, int row,
                                   SoftmaxState state, bool good) {
  SoftmaxState& stored = partials.states[row];
  store_if(wanted, &stored.row_max, good ? fminf(state.row_max, FLT_MAX) : kSpoiled);
  store_if(wanted, &stored.row_sum, state.row_sum);
}

// A finished row's place in the output.
class ResultRow {
 public:
  FA_DEVICE ResultRow(const Attention& a, const TileRows& rows, int row, SoftmaxState state,
                      bool good)
      : a_(a),
        batch_(rows.batch),
        token_(rows.token(row)),
        head_(rows.head(row)),
        good_(good),
        finished_(a, head_, good ? state : SoftmaxState::empty()),
        out_(a.out.row<uint16_t>(batch_, token_, head_)) {}

  // Takes four channels, normalised over the keys.
  FA_DEVICE void store(bool wanted, int channel, float4 x) const {
    const uint2 pairs{round(x.x, x.y), round(x.z, x.w)};
    if (wanted) *reinterpret_cast<uint2*>(out_ + channel) = pairs;
  }

  // Likewise for an fp32 output.
  FA_DEVICE void store_fp32(bool wanted, int channel, float4 x) const {
    const float weight = finished_.key_weight;
    const float4 quad{x.x * weight, x.y * weight, x.z * weight, x.w * weight};
    float* const row = a_.out.row<float>(batch_, token_, head_);
    if (wanted) *reinterpret_cast<float4*>(row + channel) = good_ ? quad : float4{};
  }

  template <bool kMayHaveStatistics>
  FA_DEVICE void store_lse(bool wanted) const {
    if (kMayHaveStatistics || a_.lse.data != nullptr) {
      finished_.store<kMayHaveStatistics>(wanted, a_, batch_, token_, head_);
    }
  }

 private:
  FA_DEVICE uint32_t round(float low, float high) const {
    const uint32_t bf16 =
        pack<Type::kBf16>(low * finished_.key_weight, high * finished_.key_weight);
    const uint32_t fp16 =
        pack<Type::kFp16>(low * finished_.key_weight, high * finished_.key_weight);
    return !good_ ? 0 : a_.out.type == Type::kBf16 ? bf16 : fp16;
  }

  const Attention& a_;
  const int batch_;
  const int token_;
  const int head_;
  const bool good_;
  const RowEpilogue finished_;
  uint16_t* const out_;
};

}  // namespace flashattn::gpu
