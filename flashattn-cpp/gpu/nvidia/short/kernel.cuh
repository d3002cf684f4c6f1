// A thread block keeps some of a sequence's keys and values in shared memory, and takes its queries
// through them 64 at a time, 16 in each warp. With fewer queries, teams of warps divide the keys.
// Each file that includes this instantiates launch_short.
#pragma once

#include "gpu/nvidia/query_rows.cuh"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/short/tables.cuh"
#include "gpu/nvidia/teams.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

// A thread block's queries.
template <class Config>
struct Piece : QueryRows<Config, ShortParams> {
  int rows;    // none if a later kernel takes the sequence
  Range keys;  // the block's part of those that any of them sees

  FA_DEVICE static Piece of(const ShortParams& params, int block) {
    const ShortCut& cut = params.cut;
    const int cluster = block / cut.parts;
    const int index = cluster / params.heads;
    const int b = index / cut.pieces;
    const int first = (cut.pieces - 1 - index % cut.pieces) * cut.piece_queries;
    const Sequence s = read_sequence(params.a, b);
    const bool is_taken = s.q_len <= cut.pieces * cut.piece_queries;
    const int rows = is_taken ? clamped(s.q_len - first, 0, cut.piece_queries) : 0;
    Range keys = rows > 0 ? s.keys_of_any({first, first + rows}) : Range{0, 0};
    if (keys.size() == 0) keys = {0, 0};
    // Dropout draws for aligned squares, and tables are read in pairs.
    if (Config::kFeatured) keys.begin = keys.begin / 16 * 16;
    if (kTakesSmallCalls && cut.parts > 1)
      keys = part_of(keys, kShortTile, block % cut.parts, cut.parts);
    Piece piece{{s, b, cluster % params.heads, first, {}}, rows, keys};
    if (Config::kFeatured && params.a.dropout) piece.nonce = params.a.dropout.nonce(b, piece.head);
    return piece;
  }
};

template <class Config>
class ShortWorker {
 public:
  FA_DEVICE ShortWorker(const ShortParams& params, const Piece<Config>& piece)
      : params_(params), a_(params.a), cut_(params.cut), piece_(piece) {}

  // The next tile's queries arrive while one is computed.
  FA_DEVICE void run() {
    load_queries(0);
    hold(piece_.keys.begin);
#pragma unroll 1
    for (int first = 0; first < piece_.rows; first += kShortTile) {
      await_tiles();
      if constexpr (Config::kHoldsQueries) {
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; ++i) queries_[i] = query_tile()(0, i);
        if (first + kShortTile < piece_.rows) {
          __syncthreads();
          load_queries(first + kShortTile);
        }
      }
      attend(first + warp_row());
    }
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  using Softmax = SoftmaxIn<Config::kFeatured ? Units::kNatural : Units::kBase2>;
  using Output = Fragment<kValueSize>;
  using Scores = Fragment<kShortTile>;

  struct Block {
    Tile<kShortTile, kHeadSize> k;
    Tile<kShortTile, kValueSize> v;
  };

  struct Shared {
    Tile<kShortTile, kHeadSize> q;
    Block first_held;
  };

  // The warp's 16 rows from `row` on. If it has none, it only helps to load.
  FA_DEVICE void attend(int row) {
    Softmax softmax;
    Output out[1] = {};
    const bool has_rows = uniform(row < piece_.rows) != 0;
    const Range own[] = {piece_.keys_of(params_, row + fragment_row(0)),
                         piece_.keys_of(params_, row + fragment_row(1))};
    if (Config::kFeatured && a_.ranges) check_ranges(row);
    const int end = uniform(piece_.keys.end);
    int turn = team();
#pragma unroll 1
    for (int key = uniform(piece_.keys.begin); key < end; key += kShortTile, --turn) {
      if (key < held_ || key >= held_ + cut_.held_keys) {
        __syncthreads();
        hold(key);
        await_tiles();
      }
      const bool is_own = has_rows && (turn & (teams() - 1)) == 0;
      if (any_lane(is_own && key < own[1].end && own[0].begin < key + kShortTile))
        step(softmax, out, row, key, own);
    }
    if constexpr (kTakesSmallCalls) {
      if (cut_.teams > 1 || cut_.parts > 1) return merge(softmax, out[0]);
    }
    if (has_rows) piece_.store(params_, row, softmax, out[0]);
  }

  // `own` are the keys that the band shows to the lane's rows.
  FA_DEVICE void step(Softmax& softmax, Output (&out)[1], int row, int key,
                      const Range (&own)[2]) const {
    const Block& block = block_at(key);
    KeyMask mask;
    if (Config::kFeatured && !mask.read(a_, place_of(row, key))) return;
    Scores scores[1] = {};
    multiply_keys(scores, right<Over::kColumns>(block.k, lane_index()));
    if constexpr (Config::kFeatured) {
      make_scores(scores[0], row, key, mask);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores[0].scale_row(r, a_.scale * kLog2E);
    }
    if (any_lane(key < own[1].begin || own[0].end < key + kShortTile)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores[0].keep_columns(r, {own[r].begin - key, own[r].end - key});
    }
    softmax.absorb(scores[0]).apply(out[0]);
    if (Config::kFeatured && a_.dropout) piece_.drop(params_, scores[0], row, key);
    PackedFragment<kShortTile> weights;
    scores[0].template round_into<kType>(weights);
    const auto values = right<Over::kRows>(block.v, lane_index());
    if (Config::kFeatured && a_.has_tables()) {
      const WeightedColumns weighted(weights);
      if (!weighted.are_all())
        return add_values<kValueSize>(out[0], weights, weighted.only_of(values), 0);
    }
    add_values<front_of(kValueSize)>(out[0], weights, values, 0);
    if (a_.value_size > front_of(kValueSize))
      add_values<kValueSize - front_of(kValueSize)>(out[0], weights, values, front_of(kValueSize));
  }

  // The channels that are always multiplied. The last quarter is often padding.
  FA_DEVICE static constexpr int front_of(int size) { return size >= 64 ? size / 4 * 3 : size; }

  template <class Keys>
  FA_DEVICE void multiply_keys(Scores (&scores)[1], const Keys& keys) const {
    constexpr int kFront = front_of(kHeadSize);
    const auto queries = [&](int /*slab*/, int i) {
      if constexpr (Config::kHoldsQueries) return queries_[i];
      return query_tile()(0, i);
    };
    multiply<kType, kFront>(scores, queries, keys);
    if (a_.head_size <= kFront) return;
    multiply<kType, kHeadSize - kFront>(
        scores, [&](int slab, int i) { return queries(slab, kFront / 16 + i); },
        [&](int index, int i) { return keys(index, kFront / 16 + i); });
  }

  // Adds to kCount channels from `first` on.
  template <int kCount, class Values>
  FA_DEVICE static void add_values(Output& out, const PackedFragment<kShortTile>& weights,
                                   const Values& values, int first) {
#pragma unroll
    for (int step = 0; step < kShortTile / 16; ++step) {
#pragma unroll
      for (int i = first / 16; i < (first + kCount) / 16; ++i) {
        const Square square = values(i, step);
        mma<kType>(out, 2 * i, weights, step, square.x[0], square.x[1]);
        mma<kType>(out, 2 * i + 1, weights, step, square.x[2], square.x[3]);
      }
    }
  }

  FA_DEVICE void make_scores(Scores& scores, int row, int key, const KeyMask& mask) const {
    piece_.make_scores(params_, scores, row, key, /*is_plain=*/true, /*hides=*/false);
    add_table_bias<kType, Across::kKeys>(a_, scores, place_of(row, key));
    mask.hide_others(a_, scores, place_of(row, key));
    if (!a_.ranges) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) keep_ranges(scores, r, ranges_of(row + fragment_row(r)), key);
  }

  FA_DEVICE TablePlace place_of(int row, int key) const {
    return {piece_.sequence, piece_.batch, piece_.head, piece_.first_query + row, key};
  }

  FA_DEVICE RangeRow ranges_of(int row) const {
    return a_.ranges.row(piece_.batch, piece_.head, piece_.query(row));
  }

  FA_DEVICE void check_ranges(int row) const {
    if (piece_.sequence.k_len == 0) return;
    const RangeRow ranges = ranges_of(row + lane_index() % kWarpRows);
    int signs = 0;
#pragma unroll 1
    for (int i = 0; i < ranges.count; ++i) signs |= ranges.at(i).begin | ranges.at(i).end;
    if (signs < 0) a_.faults->raise(Fault::kRanges, piece_.batch);
  }

  // The partial results take the place of the tiles.
  FA_DEVICE void merge(const Softmax& softmax, Output& out) const {
    using Results = TeamResults<kValueSize, Config::kThreads / kLanes>;
    static_assert(sizeof(Results) <= sizeof(Shared));
    Results& results = *dynamic_shared<Results>();
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) results.write(r, softmax.state(r), out);
    const auto store = [&](bool wanted, int row, int channel, Merged& merged) {
      const int token = piece_.sequence.q_start + piece_.first_query + row;
      merged.finish(wanted && channel == 0, a_, piece_.batch, token, piece_.head);
      const auto pair = [&](int i) { return pack<kType>(merged.out[i], merged.out[i + 1]); };
      store_if(wanted && channel < a_.value_size,
               row_of(a_.out, piece_.batch, token, piece_.head) + channel,
               uint4{pair(0), pair(2), pair(4), pair(6)});
    };
    results.merge(piece_.rows, cut_.teams, cut_.parts, store);
  }

  FA_DEVICE void load_queries(int row) const {
    const int token = piece_.sequence.q_start + piece_.first_query + row;
    loader(shared().q, a_.head_size)
        .load(row_of(a_.q, piece_.batch, token, piece_.head), a_.q.token_stride, piece_.rows - row);
  }

  // Starts to load as many blocks as fit, from the one at `first` on.
  FA_DEVICE void hold(int first) {
    const int key_head = piece_.head / params_.group;
    const int end = piece_.keys.end;
    held_ = first;
#pragma unroll 1
    for (int key = held_; key < lesser(end, held_ + cut_.held_keys); key += kShortTile) {
      Block& block = block_at(key);
      const auto row = [&](const Rows& t) {
        return row_of(t, piece_.batch, piece_.sequence.k_start + key, key_head);
      };
      loader(block.k, a_.head_size).load(row(a_.k), a_.k.token_stride, end - key);
      loader(block.v, a_.value_size).load(row(a_.v), a_.v.token_stride, end - key);
    }
  }

  template <class Target>
  FA_DEVICE static auto loader(Target& tile, int columns) {
    return loader_of<Config::kThreads>(tile, thread_index(), columns);
  }

  FA_DEVICE static Shared& shared() { return *dynamic_shared<Shared>(); }

  FA_DEVICE auto query_tile() const {
    return left<Over::kColumns>(shared().q, lane_index(), warp_row());
  }

  FA_DEVICE static int warp() { return static_cast<int>(thread_index() / kLanes); }
  FA_DEVICE int teams() const { return kTakesSmallCalls ? cut_.teams : 1; }
  FA_DEVICE int team() const { return warp() * teams() / kMostTeams; }
  FA_DEVICE int warp_row() const { return warp() * kWarpRows & (cut_.piece_queries - 1); }

  FA_DEVICE Block& block_at(int key) const {
    return (&shared().first_held)[static_cast<unsigned>(key - held_) / kShortTile];
  }

  const ShortParams& params_;
  const Attention& a_;
  const ShortCut& cut_;
  const Piece<Config>& piece_;
  int held_;  // the first key in shared memory
  Square queries_[Config::kHoldsQueries ? kHeadSize / 16 : 1];
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    short_kernel(const __grid_constant__ ShortParams params) {
  __shared__ Piece<Config> piece;
  // Without lengths or an offset of dropout, the piece depends on nothing in memory.
  if (params.a.has_lengths() || (Config::kFeatured && params.a.dropout.device_offset != nullptr))
    await_predecessor();
  if (threadIdx.x == 0) piece = Piece<Config>::of(params, static_cast<int>(blockIdx.x));
  if (threadIdx.x / kLanes == 1) prefetch_parameters(params);
  await_predecessor();
  __syncthreads();
  if (uniform(piece.rows) > 0) ShortWorker<Config>(params, piece).run();
}

template <class Config>
void launch_short(const Queue& queue, const ShortParams& params) {
  const ShortCut& cut = params.cut;
  launch<short_kernel<Config>>(
      queue,
      {params.a.batch * params.a.q_heads * cut.pieces * cut.parts, Config::kThreads,
       greater(short_shared_bytes(Config::kHeadSize, cut.held_keys), cut.least_bytes),
       most_short_bytes(queue), cut.parts},
      params);
}

}  // namespace flashattn::gpu::nvidia
