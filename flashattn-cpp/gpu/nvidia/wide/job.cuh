// What the forward kernels for wide heads do with a job, which has the latent kernels' form.
#pragma once

#include "gpu/nvidia/latent/slab.cuh"
#include "gpu/nvidia/wide/wide.h"

namespace flashattn::gpu::nvidia {

// The job of up to `rows` of a scheduled tile's queries, from its row `first_row` on, or of its
// last query if it has no such row. It takes the whole tile's keys, from a multiple of kStepKeys.
template <int kStepKeys>
FA_DEVICE LatentJob scheduled_job(const WideParams& params, int position, int first_row, int rows) {
  const Tiling& tiling = params.schedule.tiling;
  const TileId id = tiling.locate(params.a, position);
  const Sequence s = tiling.sequence(params.a, id.batch);
  const Range tile{id.index * tiling.rows, lesser((id.index + 1) * tiling.rows, s.q_len)};
  const int first = lesser(tile.begin + first_row, tile.end - 1);
  const Range queries{first, lesser(first + rows, tile.end)};
  const Range keys = s.keys_of_any(tile);
  const int start = keys.begin / kStepKeys * kStepKeys;
  return {keys.size() > 0 ? ceil_div(keys.end - start, kStepKeys) : 0,
          {id.batch, s.q_start + first, id.head, {}, queries.size()},
          s,
          keys,
          s.keys_of_all(queries),
          s.k_start,
          s.k_len,
          -1,
          true};
}

// For SlabSoftmax: a bit for each of the lane's scores from `key` on, set if the band hides it.
template <int kKeys>
FA_DEVICE uint32_t hidden_by_band(const LatentJob& job, int first_row, int key) {
  if (all_lanes(job.unmasked.begin <= key && key + kKeys <= job.unmasked.end)) return 0;
  uint32_t seen = 0;
#pragma unroll 1
  for (int r = 0; r < 2; ++r) {
    const int row = lesser(first_row + fragment_row(r), job.rows.count - 1);
    const Range keys = job.sequence.keys_of(job.rows.token(row) - job.sequence.q_start);
    seen |= Fragment<kKeys>::bits_of({keys.begin - key, keys.end - key}) << 16 * r;
  }
  __syncwarp();
  return ~seen;
}

// Reads a slab of q as an operand. Its n-th 16 columns are the channels from first + n * stride on.
// Channels past the head are zeros, and rows past the job's last repeat it.
template <int kColumns>
FA_DEVICE void read_query_slab(const Attention& a, const TileRows& rows, int first_row, int first,
                               int stride, PackedFragment<kColumns>& f) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lesser(first_row + fragment_row(r), rows.count - 1);
    const uint16_t* const own =
        a.q.row<const uint16_t>(rows.batch, rows.token(row), rows.head(row)) + first +
        2 * (lane_index() % 4);
#pragma unroll
    for (int g = 0; g < kColumns / 8; ++g) {
      const int channel = g / 2 * stride + g % 2 * 8;
      f.at(r, g) =
          first + channel < a.head_size ? *reinterpret_cast<const uint32_t*>(own + channel) : 0;
    }
  }
}

template <int kColumns>
FA_DEVICE void rescale_if_needed(Rescale rescale, Fragment<kColumns>& out) {
  if (!rescale.is_needed()) return;
  __syncwarp();  // keeps this from being predicated into the common path
  rescale.apply(out);
}

// Scales a slab's output, and stores it as a split-KV partial or as final. It has runs of
// 16 * kPacking channels from `first` on, `stride` apart, and a lane has 2 * kPacking neighbours.
template <int kPacking, int kColumns>
FA_DEVICE void store_output(const WideParams& params, const LatentJob& job, int first_row,
                            int first, int stride, Fragment<kColumns>& out, Rescale scale,
                            Type type) {
  const Attention& a = params.a;
  const TileRows& rows = job.rows;
  first += 2 * kPacking * (lane_index() % 4);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + fragment_row(r);
    const int channels = row < rows.count ? a.value_size - first : 0;
    // A factor of 0, as after a bad page, clears even a NaN.
    const auto scaled = [&](int i) {
      return scale.factor[r] == 0 ? 0.0F : out.at(r, i) * scale.factor[r];
    };
    const auto for_each_pair = [&](const auto& store) {
#pragma unroll
      for (int pair = 0; pair < kColumns / 8; ++pair) {
        const int chunk = pair / kPacking;
        const int channel = chunk / 2 * stride + chunk % 2 * 8 * kPacking + pair % kPacking * 2;
        if (channel < channels) store(channel, scaled(2 * pair), scaled(2 * pair + 1));
      }
    };
    if (job.partial >= 0) {
      float* const to = params.partials.outputs + int64_t{job.partial + row} * a.value_size + first;
      for_each_pair([&](int c, float x, float y) { *reinterpret_cast<float2*>(to + c) = {x, y}; });
    } else {
      uint16_t* const to = a.out.row<uint16_t>(rows.batch, rows.token(row), rows.head(row)) + first;
      for_each_pair([&](int c, float x, float y) {
        *reinterpret_cast<uint32_t*>(to + c) = pack_as(type, x, y);
      });
    }
    __syncwarp();
  }
}

}  // namespace flashattn::gpu::nvidia
