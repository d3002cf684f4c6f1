// Merges the parts of the tiles that decoding has cut. The workers of a tile's later parts share
// its output among them, so each reads about as much whether the tile has two parts or hundreds.
#include "cuda/decode/results.cuh"
#include "cuda/launch.cuh"

namespace flashattn::cuda {
namespace {

constexpr int kThreads = 128;  // one block stands for one worker

// Four channels of a softmax-weighted mean over some of the keys.
struct Mean {
  float4 sum = {};
  float weight = 0;
  float reference = -kInfinity;

  FA_DEVICE void merge(const Mean& other) {
    const float top = fmaxf(reference, other.reference);
    const float mine = fast_exp2(reference - subtrahend(top));
    const float theirs = fast_exp2(other.reference - subtrahend(top));
    sum = {sum.x * mine + other.sum.x * theirs, sum.y * mine + other.sum.y * theirs,
           sum.z * mine + other.sum.z * theirs, sum.w * mine + other.sum.w * theirs};
    weight = weight * mine + other.weight * theirs;
    reference = top;
  }

  FA_DEVICE Mean of_lane(int partner) const {
    const auto get = [partner](float x) { return __shfl_xor_sync(kAllLanes, x, partner); };
    return {{get(sum.x), get(sum.y), get(sum.z), get(sum.w)}, get(weight), get(reference)};
  }
};

__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ DecodeParams params) {
  const Attention& a = params.a;
  const Partials& partials = params.partials;
  const int slot = blockIdx.x / params.split.columns;
  const int column = blockIdx.x % params.split.columns;
  await_predecessor();
  const Share share = partials.shares[blockIdx.x];
  const Parts parts = share.parts;
  if (parts.count == 0) return;

  const int row_quads = a.value_size / 4;
  const int quads = share.rows.count * row_quads;
  const int each = ceil_div(quads, parts.count - 1);
  const int begin = (slot - parts.first_slot - 1) * each;
  const int end = lesser(begin + each, quads);
  // The lanes that read the parts of one quad of channels.
  const int team = lesser(1 << (31 - __clz(parts.count - 1)), kLanes);
  const int member = threadIdx.x % team;

  for (int first = begin; first < end; first += kThreads / team) {
    const int quad = first + threadIdx.x / team;
    const int row = quad / row_quads;
    const int channel = quad % row_quads * 4;
    Mean mean;
#pragma unroll 4
    for (int part = member; part < (quad < end ? parts.count : 0); part += team) {
      const int64_t at = partial_row(params, parts, part, column) + row;
      mean.merge({*reinterpret_cast<const float4*>(partials.outputs + at * a.value_size + channel),
                  1, partials.log2_sums[at]});
    }
    for (int partner = 1; partner < team; partner *= 2) mean.merge(mean.of_lane(partner));
    if (quad >= end || member != 0) continue;
    const float inverse = mean.weight == 0 ? 0.0F : __fdividef(1.0F, mean.weight);
    const float4 x = mean.sum;
    store_result(a, share.rows, row, channel,
                 {x.x * inverse, x.y * inverse, x.z * inverse, x.w * inverse},
                 mean.reference == kSpoiled ? kSpoiled : mean.reference + __log2f(mean.weight));
  }
}

}  // namespace

void launch_merge(const Queue& queue, const DecodeParams& params) {
  launch<merge_kernel>(queue, {params.split.slots * params.split.columns, kThreads}, params);
}

}  // namespace flashattn::cuda
