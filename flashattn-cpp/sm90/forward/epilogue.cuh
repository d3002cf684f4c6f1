// Ends a tile: normalises a warp's 16 rows, stores them, and checks that nothing overflowed.
#pragma once

#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"
#include "sm90/forward/shared.cuh"

namespace flashattn::sm90 {

// Scales and rounds the output, and hands it to store(column, piece) in pieces of 32 columns. A
// row's residue stays 0 unless it has a NaN or an infinity: only those survive a product with 0.
template <Type kType, int kColumns, class Store>
FA_DEVICE void round_output(cuda::Fragment<kColumns>& out, const float (&factor)[2],
                            uint32_t (&residue)[2], const Store& store) {
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    cuda::PackedFragment<32> piece;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* pair = &out.x[column / 2 + 2 * i];
      piece.x[i] = cuda::pack<kType>(pair[0] * factor[i % 2], pair[1] * factor[i % 2]);
      residue[i % 2] = cuda::packed_fma<kType>(piece.x[i], 0, residue[i % 2]);
    }
    store(column, piece);
  }
}

// `warp` counts the block's consumer warps.
template <class Config>
FA_DEVICE void finish_tile(const ForwardParams& params, ForwardShared<Config>& shared, Job& job,
                           int warp, const cuda::Softmax& softmax,
                           cuda::Fragment<Config::kValueSize>& out) {
  const Attention& a = params.a;
  const int first_query = job.first_query + warp * cuda::kWarpRows;
  const int first_token = job.sequence.q_start + first_query;
  const int rows = cuda::uniform(job.sequence.q_len - first_query);
  const bool careful = cuda::uniform(job.careful) != 0;
  const int row = cuda::fragment_row(0);
  const bool exists[2] = {row < rows, row + 8 < rows};

  float inverse[2];
  uint32_t residue[2];
  float* lse =
      static_cast<float*>(a.lse.data) + a.lse.offset(job.batch, first_token + row, job.head);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = cuda::sum_across<4>(softmax.sum[r]);
    const float reference = softmax.reference[r];
    const cuda::WithSink total(a, job.head, reference + __log2f(sum));
    inverse[r] = sum == 0 ? 0.0F : __fdividef(total.share, sum);
    if constexpr (Config::kAllFeatures) {
      inverse[r] *= a.dropout.gain;
      if (a.row_max.data != nullptr) {
        cuda::store_statistics(exists[r] && cuda::lane_index() % 4 == 0, a, job.batch,
                               first_token + row + 8 * r, job.head, reference, sum);
      }
    }
    residue[r] =
        sum < cuda::kLargestSum && fabsf(cuda::subtrahend(reference)) < cuda::kLargestReference
            ? 0
            : 0x7FFF;
    cuda::store_if(exists[r] && a.lse.data != nullptr && cuda::lane_index() % 4 == 0,
                   lse + 8 * r * a.lse.token_stride, total.lse);
  }

  const bool buffer_is_free =
      Config::kStagedOutput && !(Config::kMayStageBias && params.stages_bias);
  if (buffer_is_free && rows >= cuda::kWarpRows) {
    if constexpr (Config::kStagedOutput) {
      cute::tma_store_wait<0>();
      if (careful && !Config::kFeatured)
        await_stores();  // a tile's second result has to land after its first
      __syncwarp();
      round_output<Config::kType>(out, inverse, residue, [&](int column, const auto& piece) {
        shared.out[warp].write(0, column, piece);
      });
      publish_shared_writes();
      if (cute::elect_one_sync()) {
        store_tile(shared.out[warp], params.out, Corner(a.out, job.batch, first_token, job.head));
      }
      __syncwarp();
    }
  } else {
    auto* target =
        static_cast<uint16_t*>(a.out.data) + a.out.offset(job.batch, first_token + row, job.head);
    round_output<Config::kType>(out, inverse, residue, [&](int column, const auto& piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        cuda::store_row(piece, r, target + 8 * r * a.out.token_stride + column,
                        exists[r] ? a.value_size - column : 0);
      }
    });
  }

  const uint32_t overflow = (exists[0] ? residue[0] : 0) | (exists[1] ? residue[1] : 0);
  if (__any_sync(cuda::kAllLanes, overflow != 0 && !careful)) job.overflowed = true;
}

}  // namespace flashattn::sm90
