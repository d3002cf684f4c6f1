// Cuts d_bias into tiles. A job owns one, and visits in turn each patch of scores that the tile is
// broadcast to. So no sum is shared among blocks, and results always repeat.
#pragma once

#include "common/backward.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// The scores that a job visits.
struct BiasJob {
  Range batch, heads, queries, keys;
};

template <int kRows, int kColumns>
class BiasTiles {
 public:
  explicit BiasTiles(const Backward& call)
      : batch_{call.d_bias.sequences, call.a.batch, 1},
        heads_{call.d_bias.heads, call.a.q_heads, 1},
        queries_{call.d_bias.queries, call.a.q_tokens, kRows},
        keys_{call.d_bias.keys, call.a.k_tokens, kColumns} {}

  FA_INLINE int64_t jobs() const {
    return int64_t{batch_.tiles()} * heads_.tiles() * queries_.tiles() * keys_.tiles();
  }

  FA_INLINE BiasJob job(int64_t number) const {
    BiasJob job;
    job.keys = keys_.take(number);
    job.queries = queries_.take(number);
    job.heads = heads_.take(number);
    job.batch = batch_.take(number);
    return job;
  }

  // The block sums a job's tile along the axes on which d_bias has one element, and writes it.
  template <int kStride>
  FA_DEVICE void store(const Rows& d_bias, const BiasJob& job,
                       const float (&tile)[kRows][kStride]) const {
    const int rows = queries_.is_summed() ? 1 : job.queries.size();
    const int columns = keys_.is_summed() ? 1 : job.keys.size();
    for (auto i = static_cast<int>(threadIdx.x); i < rows * columns;
         i += static_cast<int>(blockDim.x)) {
      const int row = i / columns;
      const int column = i % columns;
      float sum = 0;
      for (int r = row; r < (queries_.is_summed() ? kRows : row + 1); ++r) {
        for (int c = column; c < (keys_.is_summed() ? kColumns : column + 1); ++c)
          sum += tile[r][c];
      }
      float* const to =
          d_bias.row<float>(job.batch.begin, job.queries.begin + row, job.heads.begin);
      to[(job.keys.begin + column) * d_bias.channel_stride] = sum;
    }
  }

 private:
  // An axis of the scores.
  struct Axis {
    int size;    // in d_bias
    int scores;  // in the call, at most
    int tile;

    FA_INLINE bool is_summed() const { return size == 1; }
    FA_INLINE int tiles() const { return ceil_div(size, tile); }

    // Takes this axis's digit off a job's number, and returns the scores that the job visits.
    FA_INLINE Range take(int64_t& job) const {
      const int first = static_cast<int>(job % tiles()) * tile;
      job /= tiles();
      return {first, is_summed() ? scores : lesser(first + tile, size)};
    }
  };

  Axis batch_, heads_, queries_, keys_;
};

}  // namespace flashattn::gpu
