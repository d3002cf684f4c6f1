// A thread block keeps a short sequence's keys and values in shared memory, and takes its queries
// through them 64 at a time, 16 in each warp. Each file that includes this instantiates
// launch_short.
#pragma once

#include "gpu/nvidia/query_rows.cuh"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

// A thread block's queries.
template <class Config>
struct Piece : QueryRows<Config, ShortParams> {
  int rows;    // none if a later kernel takes the sequence
  Range keys;  // that any of them sees

  FA_DEVICE static Piece of(const ShortParams& params, int block) {
    const int index = block / params.heads;
    const int b = index / params.pieces;
    const int first = index % params.pieces * params.piece_queries;
    const Sequence s = read_sequence(params.a, b);
    const bool is_taken = s.q_len <= params.pieces * params.piece_queries;
    const int rows = is_taken ? clamped(s.q_len - first, 0, params.piece_queries) : 0;
    const Range keys = rows > 0 ? s.keys_of_any({first, first + rows}) : Range{0, 0};
    return {{s, b, block % params.heads, first}, rows, keys.size() > 0 ? keys : Range{0, 0}};
  }
};

template <class Config>
class ShortWorker {
 public:
  FA_DEVICE ShortWorker(const ShortParams& params, const Piece<Config>& piece)
      : params_(params), a_(params.a), piece_(piece) {}

  // The next tile's queries arrive while one is computed.
  FA_DEVICE void run() {
    load_queries(0);
    hold(piece_.keys.begin / kShortTile * kShortTile);
#pragma unroll 1
    for (int first = 0; first < piece_.rows; first += kShortTile) {
      await_tiles();
      const auto queries = left<Over::kColumns>(tiles()[0], lane_index(), warp_row());
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) queries_[i] = queries(0, i);
      if (first + kShortTile < piece_.rows) {
        __syncthreads();
        load_queries(first + kShortTile);
      }
      attend(first + warp_row());
    }
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kHeadSize = Config::kHeadSize;
  using Buffer = Tile<kShortTile, kHeadSize>;
  using Softmax = SoftmaxIn<Config::kFeatured ? Units::kNatural : Units::kBase2>;
  using Output = Fragment<kHeadSize>;

  // The warp's 16 rows from `row` on. If it has none, it only helps to load.
  FA_DEVICE void attend(int row) {
    Softmax softmax;
    Output out[1] = {};
    const bool has_rows = uniform(row < piece_.rows) != 0;
    const Range own[] = {piece_.keys_of(params_, row + fragment_row(0)),
                         piece_.keys_of(params_, row + fragment_row(1))};
    const int end = uniform(piece_.keys.end);
#pragma unroll 1
    for (int key = uniform(piece_.keys.begin) / kShortTile * kShortTile; key < end;
         key += kShortTile) {
      if (key < held_ || key >= held_ + params_.held_keys) {
        __syncthreads();
        hold(key);
        await_tiles();
      }
      if (has_rows && any_lane(key < own[1].end && own[0].begin < key + kShortTile))
        step(softmax, out, row, key, own);
    }
    if (has_rows) piece_.store(params_, row, softmax, out[0]);
  }

  // `own` are the keys that the band shows to the lane's rows.
  FA_DEVICE void step(Softmax& softmax, Output (&out)[1], int row, int key,
                      const Range (&own)[2]) const {
    const Buffer* const k_and_v = buffers_of(key);
    const bool hides = Config::kFeatured && a_.survey && piece_.hides_keys(a_, key);
    Fragment<kShortTile> scores[1] = {};
    multiply<kType, kHeadSize>(
        scores, [&](int /*slab*/, int i) { return queries_[i]; },
        right<Over::kColumns>(k_and_v[0], lane_index()));
    if constexpr (Config::kFeatured) {
      piece_.make_scores(params_, scores[0], row, key, !a_.survey, hides);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores[0].scale_row(r, a_.scale * kLog2E);
    }
    if (any_lane(key < own[1].begin || own[0].end < key + kShortTile)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores[0].keep_columns(r, {own[r].begin - key, own[r].end - key});
    }
    softmax.absorb(scores[0]).apply(out[0]);
    if constexpr (Config::kFeatured) piece_.drop(params_, scores[0], row, key);
    multiply<kType, kShortTile>(
        out, [&](int /*slab*/, int i) { return round_square<kType>(scores[0], i); },
        right<Over::kRows>(k_and_v[1], lane_index()));
  }

  FA_DEVICE void load_queries(int row) const {
    piece_.load_queries(params_, loader(tiles()[0], a_.head_size), row);
  }

  // Starts to load as many blocks as fit, from the one at `first` on.
  FA_DEVICE void hold(int first) {
    const int key_head = piece_.head / params_.group;
    const int end = piece_.keys.end;
    held_ = first;
#pragma unroll 1
    for (int key = held_; key < lesser(end, held_ + params_.held_keys); key += kShortTile) {
      Buffer* const k_and_v = buffers_of(key);
      const auto row = [&](const Rows& t) {
        return row_of(t, piece_.batch, piece_.sequence.k_start + key, key_head);
      };
      loader(k_and_v[0], a_.head_size).load(row(a_.k), a_.k.token_stride, end - key);
      const auto values = loader(k_and_v[1], a_.value_size);
      if constexpr (Config::kFeatured) {
        SeenKeys::of<true>(a_, piece_.batch, key_head, key)
            .load(values, row(a_.v), a_.v.token_stride, end - key);
      } else {
        values.load(row(a_.v), a_.v.token_stride, end - key);
      }
    }
  }

  FA_DEVICE static auto loader(Buffer& tile, int columns) {
    return loader_of<Config::kThreads>(tile, thread_index(), columns);
  }

  // Of q, and then of each block's k and v.
  FA_DEVICE static Buffer* tiles() { return dynamic_shared<Buffer>(); }

  FA_DEVICE static int warp_row() { return static_cast<int>(thread_index() / kLanes) * kWarpRows; }

  FA_DEVICE Buffer* buffers_of(int key) const {
    return tiles() + 1 + 2 * (static_cast<unsigned>(key - held_) / kShortTile);
  }

  const ShortParams& params_;
  const Attention& a_;
  const Piece<Config>& piece_;
  int held_;  // the first key in shared memory
  Square queries_[kHeadSize / 16];
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    short_kernel(const __grid_constant__ ShortParams params) {
  __shared__ Piece<Config> piece;
  await_predecessor();
  if (threadIdx.x == 0) piece = Piece<Config>::of(params, static_cast<int>(blockIdx.x));
  __syncthreads();
  if (uniform(piece.rows) > 0) ShortWorker<Config>(params, piece).run();
}

template <class Config>
void launch_short(const Queue& queue, const ShortParams& params) {
  constexpr int kSize = Config::kHeadSize;
  constexpr int kMostBytes = short_shared_bytes(kSize, most_held_keys(kSize));
  const Attention& a = params.a;
  launch<short_kernel<Config>>(queue,
                               {a.batch * a.q_heads * params.pieces, Config::kThreads,
                                short_shared_bytes(kSize, params.held_keys), kMostBytes},
                               params);
}

}  // namespace flashattn::gpu::nvidia
