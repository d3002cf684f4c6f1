// Merges the parts of the tiles that decoding has cut. The workers of a tile's later parts share
// its output among them, so each reads about as much whether the tile has two parts or hundreds.
// The kernel is so short that its time is its count of instructions, hence shifts in place of
// divisions.
#include "gpu/decode/results.cuh"
#include "gpu/launch.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 128;  // a block stands for a worker, or for a slice of a wide one
constexpr int kResident = 8;   // blocks on a multiprocessor
constexpr int kAtOnce = 5;     // reads in flight: a warp's are one from each multiprocessor

// Four channels of a sum of parts, each weighted by 2^(its log2 sum - reference).
struct Sum {
  float x[4] = {};
  float weight = 0;
  float reference = -kInfinity;

  FA_DEVICE void raise_to(float top) {
    const float factor = fast_exp2(reference - subtrahend(top));
    for (int i = 0; i < 4; ++i) x[i] *= factor;
    weight *= factor;
    reference = top;
  }

  FA_DEVICE void add(const float4 (&parts)[kAtOnce], const float (&log2_sums)[kAtOnce]) {
    float top = reference;
    for (int n = 0; n < kAtOnce; ++n) top = fmaxf(top, log2_sums[n]);
    raise_to(top);
    for (int n = 0; n < kAtOnce; ++n) {
      const float w = fast_exp2(log2_sums[n] - subtrahend(top));
      const float part[] = {parts[n].x, parts[n].y, parts[n].z, parts[n].w};
      for (int i = 0; i < 4; ++i) x[i] = fmaf(part[i], w, x[i]);
      weight += w;
    }
  }

  // Over each aligned group of `team` lanes.
  FA_DEVICE void add_across(int team) {
    float top = reference;
#pragma unroll 1
    for (int step = 1; step < team; step *= 2) top = fmaxf(top, shuffle_xor(top, step));
    raise_to(top);
#pragma unroll 1
    for (int step = 1; step < team; step *= 2) {
      for (int i = 0; i < 4; ++i) x[i] += shuffle_xor(x[i], step);
      weight += shuffle_xor(weight, step);
    }
  }
};

// The largest of a row's scores in its first `count` parts, which an aligned team of lanes reads.
FA_DEVICE float largest_score(const DecodeParams& params, Parts parts, int count, int column,
                              int row, int team) {
  float largest = -kInfinity;
#pragma unroll 4
  for (int part = lane_index() & (team - 1); part < count; part += team) {
    largest = fmaxf(largest, params.partial_maxima[partial_row(params, parts, part, column) + row]);
  }
#pragma unroll 1
  for (int step = 1; step < team; step *= 2) {
    largest = fmaxf(largest, shuffle_xor(largest, step));
  }
  return largest;
}

template <bool kMaxima>
__global__ void __launch_bounds__(kThreads, kResident)
    merge_kernel(const Divisor row_quads, const int slices_log2,
                 const __grid_constant__ DecodeParams params) {
  const Attention& a = params.a;
  const Partials& partials = params.partials;
  const int worker = static_cast<int>(blockIdx.x) >> slices_log2;
  const int slot = worker / params.split.columns;
  const int column = worker % params.split.columns;
  prefetch_plain_parameters(params);
  await_predecessor();
  const Share share = partials.shares[worker];
  const Parts parts = share.parts;
  if (parts.count == 0) return;

  // The block takes a range of quads of channels, and a team of lanes reads the parts of each.
  const int quads = share.rows.count * row_quads;
  const int each = ((quads - 1) >> (highest_one(parts.count - 1) + slices_log2)) + 1;
  const int slice = static_cast<int>(blockIdx.x) - (worker << slices_log2);
  const int begin = (((slot - parts.first_slot - 1) << slices_log2) + slice) * each;
  const int end = lesser(begin + each, quads);
  const int team_log2 = lesser(highest_one((parts.count - 1) / kAtOnce * 2 + 1), 5);
  const int team = 1 << team_log2;
  const int member = static_cast<int>(threadIdx.x) & (team - 1);

#pragma unroll 1
  for (int quad = begin + (static_cast<int>(threadIdx.x) >> team_log2); any_lane(quad < end);
       quad += kThreads >> team_log2) {
    const int row = quad / row_quads;
    const int channel = quad % row_quads * 4;
    const int count = quad < end ? parts.count : 0;
    const float largest = kMaxima ? largest_score(params, parts, count, column, row, team) : 0;
    Sum sum;
#pragma unroll 1
    for (int first = member; first < count; first += kAtOnce * team) {
      float4 outputs[kAtOnce];
      float log2_sums[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        // Past the last part, the first one is read again and weighs nothing.
        const bool exists = first + n * team < count;
        const int at = partial_row(params, parts, exists ? first + n * team : first, column) + row;
        outputs[n] = *reinterpret_cast<const float4*>(partials.outputs +
                                                      int64_t{at} * a.value_size + channel);
        log2_sums[n] = exists ? partials.log2_sums[at] : -kInfinity;
        if (kMaxima && log2_sums[n] != kSpoiled)
          log2_sums[n] += params.partial_maxima[at] - subtrahend(largest);
      }
      sum.add(outputs, log2_sums);
    }
    sum.add_across(team);
    if (quad >= end || member != 0) continue;
    const float inverse = sum.weight == 0 ? 0.0F : fast_divide(1.0F, sum.weight);
    const float log2_sum =
        sum.reference == kSpoiled ? kSpoiled : sum.reference + fast_log2(sum.weight);
    store_result(a, share.rows, row, channel,
                 {sum.x[0] * inverse, sum.x[1] * inverse, sum.x[2] * inverse, sum.x[3] * inverse},
                 kMaxima ? subtrahend(largest) + log2_sum : log2_sum);
    if (kMaxima && channel == 0) {
      store_statistics(a, share.rows, row, largest, fast_exp2(log2_sum), log2_sum != kSpoiled);
    }
  }
}

}  // namespace

void launch_merge(const Queue& queue, const DecodeParams& params) {
  const Divisor row_quads(params.a.value_size / 4);
  const int workers = params.split.slots * params.split.columns;
  const int most_slices = lesser(kResident * queue.multiprocessors / workers,
                                 params.partials.rows * row_quads / kThreads);
  int slices_log2 = 0;
  while (2 << slices_log2 <= most_slices) ++slices_log2;
  const Grid grid{workers << slices_log2, kThreads};
  if (params.keeps_maxima()) {
    launch<merge_kernel<true>>(queue, grid, row_quads, slices_log2, params);
  } else {
    launch<merge_kernel<false>>(queue, grid, row_quads, slices_log2, params);
  }
}

}  // namespace flashattn::gpu
