// All of backward for a sequence whose keys fit one thread block, 16 in each warp. A step takes a
// slab of queries for each warp, from any heads of the group. Scores are transposed, with keys in
// the rows. Each file that includes this instantiates launch_shortbackward.
#pragma once

#include "common/shards.h"
#include "gpu/math/split_lse.cuh"
#include "gpu/nvidia/cluster.cuh"
#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/short/backward.h"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/short/tables.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

// A warp's 16 queries of a step.
struct alignas(128) QuerySlab {
  SplitLse lse[kWarpRows];
  float deltas[kWarpRows];
  Range keys;  // that any of them sees
  int head;
  int first;
  Nonce nonce;
  int exponents[kMostShortWarps];  // for fp16, of the unit of each warp's dS
};

// What a warp's keys contribute to a slab with a coarse lse.
struct Measures {
  SoftmaxState states[kWarpRows];
  float largest_key;  // the largest magnitude in those that are seen
};

template <class Config>
struct WarpSpace {
  using Slab = Tile<kWarpRows, Config::kHeadSize>;
  static constexpr int kQuads = Config::kColumns / 4;  // of dk and dv, in a lane

  union {
    struct {
      Slab k, v, q, d_out;
    } in;
    float4 sums[kQuads][kLanes];  // after the last step
  };
  union {
    Slab out;  // until the deltas are known
    // The slab's dS over each warp's keys, as left operands.
    uint4 gradients[kMostShortWarps][kLanes];
    Measures measures[kMostShortWarps];
  };
  QuerySlab slab;
};

template <class Config>
class ShortDifferentiator {
 public:
  FA_DEVICE ShortDifferentiator(const ShortBackwardParams& params, const Sequence& sequence,
                                int batch, int key_head, int first_column)
      : params_(params),
        call_(params.call),
        a_(params.call.a),
        sequence_(sequence),
        batch_(batch),
        key_head_(key_head),
        first_column_(first_column) {}

  FA_DEVICE void run() {
    const int token = sequence_.k_start + first_key();
    load(own().in.k, a_.k, token, key_head_, sequence_.k_len - first_key(), a_.head_size);
    load(own().in.v, a_.v, token, key_head_, sequence_.k_len - first_key(), a_.value_size);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int key = first_key() + fragment_row(r);
      visible_[r] = key < sequence_.k_len ? sequence_.queries_of(key) : Range{0, 0};
    }
    const int of_head = uniform(ceil_div(query_room(), kWarpRows));
    const int each = ceil_div(of_head * params_.group, params_.cut.parts);
    const int end = lesser((own_part(params_.cut.parts) + 1) * each, of_head * params_.group);
#pragma unroll 1
    for (int first = own_part(params_.cut.parts) * each; first < end; first += params_.cut.warps) {
      const int index = first + warp_;
      const bool is_coarse = index < end && fetch(key_head_ * params_.group + index / of_head,
                                                  index % of_head * kWarpRows);
      await_own();
      const int slabs = lesser(end - first, params_.cut.warps);
      // One copy of the code gives both passes the same scores, to the last bit.
#pragma unroll 1
      for (int pass = any_thread(is_coarse) ? 0 : 1; pass < 2; ++pass) {
#pragma unroll 1
        for (int i = 0; i < slabs; ++i) meet(spaces()[i], /*only_measures=*/pass == 0);
        __syncthreads();
        if (pass == 1) break;
        if (index < end) split_coarse_lse();
        __syncthreads();
      }
      if (index < end) store_query_gradients();
      sync_warp();
    }
    await_own();
    store_key_gradients();
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kColumns = Config::kColumns;
  // dS could overflow or vanish in fp16. So it is divided by a unit, the power of two that brings
  // the largest so far to 2^14. These are values of fp32's exponent field.
  static constexpr bool kHasUnits = kType == Type::kFp16;
  static constexpr int kOne = 127;
  static constexpr int kLeastUnit = kOne - 100;
  using Space = WarpSpace<Config>;
  using Slab = typename Space::Slab;
  using Scores = Fragment<kWarpRows>;

  // Loads the warp's slab of queries, and finds its row terms. Returns whether an lse is coarse.
  FA_DEVICE bool fetch(int head, int first) const {
    Space& space = own();
    QuerySlab& slab = space.slab;
    const int token = sequence_.q_start + first;
    const int rows = clamped(sequence_.q_len - first, 0, kWarpRows);
    load(space.in.d_out, call_.d_out, token, head, rows, a_.value_size);
    load(space.out, a_.out, token, head, rows, a_.value_size);
    load(space.in.q, a_.q, token, head, rows, a_.head_size);
    // The lanes that will hold the diagonal of d_out * out^T.
    const int r = lane_index() % 4 == lane_index() / 8 ? 0 : 1;
    const int row = fragment_row(r);
    const bool writes = lane_index() % 4 == (lane_index() / 8 + r) % 4;
    const auto term = [&](const Rows& t) { return *t.row<float>(batch_, token + row, head); };
    const float lse = row < rows ? term(a_.lse) : -kInfinity;
    const float d_lse = row < rows && call_.d_lse.data != nullptr ? term(call_.d_lse) : 0.0F;
    if (any_lane(rows > 0 && sequence_.k_len > 0))
      prefetch_tables(head, first + lesser(lane_index() / 2, rows - 1));
    if (lane_index() == 0) {
      slab.keys = rows > 0 ? sequence_.keys_of_any({first, first + rows}) : Range{0, 0};
      slab.head = head;
      slab.first = first;
      if (a_.dropout) slab.nonce = a_.dropout.nonce(batch_, head);
    }
    await_own();
    Scores products[1] = {};
    multiply<kType, kHeadSize>(products, left<Over::kColumns>(space.in.d_out, lane_index()),
                               right<Over::kColumns>(space.out, lane_index()));
    const bool is_odd = lane_index() / 4 % 2 != 0;
    const float upper = is_odd ? products[0].at(0, 1) : products[0].at(0, 0);
    const float lower = shuffle(is_odd ? products[0].at(1, 3) : products[0].at(1, 2),
                                lane_index() / 4 * 4 + lane_index() / 8);
    if (writes) {
      slab.lse[row] = SplitLse::of(lse);
      slab.deltas[row] = lse != -kInfinity ? (r == 0 ? upper : lower) - d_lse : 0.0F;
    }
    return !call_.has_merged_lse && is_coarse(kType, lse);
  }

  FA_DEVICE void prefetch_tables(int head, int query) const {
#pragma unroll 1
    for (int first = 0; a_.has_tables() && first < params_.cut.warps * kWarpRows; first += 64) {
      const int key = lesser(first + lane_index() % 2 * 63, sequence_.k_len - 1);
      if (a_.bias.data != nullptr) prefetch_element(a_.bias, batch_, head, query, key);
      if (a_.mask.data != nullptr) prefetch_element(a_.mask, batch_, head, query, key);
    }
  }

  // The warp's keys with a slab of queries.
  FA_DEVICE void meet(Space& queries, bool only_measures) {
    QuerySlab& slab = queries.slab;
    if (!any_lane(overlap(slab.keys, {first_key(), first_key() + kWarpRows}).size() > 0)) return;
    Scores scores[1] = {};
    Scores gradients[1] = {};
    multiply<kType, kHeadSize>(scores, left<Over::kColumns>(own().in.k, lane_index()),
                               right<Over::kColumns>(queries.in.q, lane_index()));
    multiply<kType, kHeadSize>(gradients, left<Over::kColumns>(own().in.v, lane_index()),
                               right<Over::kColumns>(queries.in.d_out, lane_index()));
    make_scores(scores[0], slab);
    if (only_measures) return measure(scores[0], queries);
    differentiate(scores[0], gradients[0], slab);
    if constexpr (kHasUnits) {
      divide_by_unit(gradients[0]);
      if (lane_index() == 0) slab.exponents[warp_] = exponent_;
    }
    const Square weights = round_square<kType>(scores[0], 0);
    const Square rounded = round_square<kType>(gradients[0], 0);
    queries.gradients[warp_][lane_index()] = {transposed(rounded.x[0]), transposed(rounded.x[2]),
                                              transposed(rounded.x[1]), transposed(rounded.x[3])};
    add_product(dv_, weights, columns_of(queries.in.d_out));
    add_product(dk_, rounded, columns_of(queries.in.q));
  }

  FA_DEVICE void make_scores(Scores& x, const QuerySlab& slab) const {
    const int first = slab.first;
#pragma unroll
    for (float& product : x.x) product = unfused_product(product, a_.scale);
    const TablePlace place{sequence_, batch_, slab.head, first, first_key()};
    add_table_bias<kType, Across::kQueries>(a_, x, place);
    keep_masked<Across::kQueries>(a_, x, place);
    const Range both = overlap(visible_[0], visible_[1]);
    if (all_lanes(both.begin <= first && first + kWarpRows <= both.end)) return;
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (!visible_[r].contains(first + column_at(i))) x.at(r, i) = -kInfinity;
      }
    }
  }

  // Turns scores into P after dropout, and dP into dS. A weight of 0 hides a value that is NaN.
  FA_DEVICE void differentiate(Scores& x, Scores& dx, const QuerySlab& slab) const {
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i) {
      const SplitLse lse = slab.lse[column_at(i)];
#pragma unroll
      for (int r = 0; r < 2; ++r) x.at(r, i) = fast_exp2(lse.exponent(x.at(r, i)) * kLog2E);
    }
    Scores weights = x;
    if (a_.dropout) {
      for_each_draw<Across::kQueries, kWarpRows>(
          a_.dropout, slab.nonce, first_key(), slab.first, [&](int i, bool kept) {
            x.x[i] = kept ? x.x[i] : 0.0F;
            dx.x[i] = kept ? dx.x[i] * a_.dropout.gain : 0.0F;
          });
    }
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i) {
      const float delta = slab.deltas[column_at(i)];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float weight = weights.at(r, i);
        dx.at(r, i) = weight == 0 ? 0.0F : weight * (dx.at(r, i) - delta);
      }
    }
  }

  // NaN and infinity spoil their own rows, but must not set the others' unit.
  FA_DEVICE void divide_by_unit(Scores& gradients) {
    float largest = 0;
#pragma unroll
    for (const float x : gradients.x) largest = fmaxf(largest, fabsf(x) < kInfinity ? fabsf(x) : 0);
    const int exponent = max_of_lanes(bit_cast<int>(largest) >> 23) - 14;
    if (exponent > exponent_) {
      const float factor = power_of_two(exponent_ - exponent);
#pragma unroll
      for (float& x : dk_[0].x) x *= factor;
      exponent_ = exponent;
    }
#pragma unroll
    for (float& x : gradients.x) x *= power_of_two(kOne - exponent_);
  }

  FA_DEVICE void measure(Scores& scores, Space& queries) const {
    Measures& measures = queries.measures[warp_];
    float largest = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float of_row = largest_in(own().in.k, fragment_row(r));
      if (scores.own_max(r) > -kInfinity) largest = fmaxf(largest, of_row);
    }
    largest = largest_magnitude(largest);
    if (lane_index() == 0) measures.largest_key = largest;
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      float x[] = {scores.at(0, i), scores.at(1, i)};
      SoftmaxState state{fmaxf(x[0], x[1]), 0};
#pragma unroll
      for (int apart = 4; apart < kLanes; apart *= 2)
        state.row_max = fmaxf(state.row_max, shuffle_xor(state.row_max, apart));
      state.weigh(x, {});
#pragma unroll
      for (int apart = 4; apart < kLanes; apart *= 2)
        state.row_sum += shuffle_xor(state.row_sum, apart);
      if (lane_index() < 4) measures.states[column_at(i)] = state;
    }
  }

  // Replaces the slab's coarse lses with measured ones, unless they are of more keys.
  FA_DEVICE void split_coarse_lse() const {
    QuerySlab& slab = own().slab;
    const int row = lane_index() % kWarpRows;
    const Range warps = warps_of(slab.keys);
    SoftmaxState state = SoftmaxState::empty();
    float largest_key = 0;
#pragma unroll 1
    for (int w = warps.begin; w < warps.end; ++w) {
      state.merge(own().measures[w].states[row], {});
      largest_key = fmaxf(largest_key, own().measures[w].largest_key);
    }
    const float lse = slab.lse[row].row_max;
    const SplitLse measured = SplitLse::measured(a_, slab.head, state);
    const float partial_sum =
        partial_sum_of(largest_in(own().in.q, row), largest_key, a_.scale, a_.head_size);
    sync_warp();
    if (lane_index() == row && is_coarse(kType, lse) &&
        !is_of_more_keys(kType, lse, measured.row_max, measured.log_sum, partial_sum)) {
      slab.lse[row] = measured;
    }
  }

  // Of a row's magnitudes.
  FA_DEVICE static float largest_in(Slab& slab, int row) {
    float largest = 0;
#pragma unroll 1
    for (int c = 0; c < kHeadSize; ++c) {
      const uint16_t bits = reinterpret_cast<const uint16_t*>(&slab.at(row, c / 8))[c % 8];
      largest = fmaxf(largest, fabsf(unpack<kType>(bits)));
    }
    return largest;
  }

  FA_DEVICE void store_query_gradients() const {
    const QuerySlab& slab = own().slab;
    const Range warps = warps_of(slab.keys);
    int exponent = kOne;
    if constexpr (kHasUnits) {
      const int w = lane_index() % kMostShortWarps;
      exponent = max_of_lanes(warps.contains(w) ? slab.exponents[w] : kLeastUnit);
    }
    Fragment<kColumns> dq[1] = {};
#pragma unroll 1
    for (int w = warps.begin; w < warps.end; ++w) {
      const uint4 x = own().gradients[w][lane_index()];
      Square gradients{{x.x, x.y, x.z, x.w}};
      if constexpr (kHasUnits) {
        const float factor = power_of_two(slab.exponents[w] - exponent);
#pragma unroll
        for (uint32_t& pair : gradients.x)
          pair = packed_fma<kType>(pair, pack<kType>(factor, factor), 0);
      }
      add_product(dq, gradients, WeightedColumns(gradients).only_of(columns_of(spaces()[w].in.k)));
    }
    store(dq[0], a_.scale * power_of_two(exponent - kOne), call_.dq, sequence_.q_start + slab.first,
          slab.head, query_room() - slab.first, 0, a_.head_size);
  }

  // Each part adds up some pieces of all parts' sums, in order.
  FA_DEVICE void store_key_gradients() const {
    constexpr int kPiece = 32;
    constexpr int kHalf = Space::kQuads / 2;
    const int parts = params_.cut.parts;
    const float unit = power_of_two(exponent_ - kOne);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float* const k = dk_[0].x + 4 * i;
      const float* const v = dv_[0].x + 4 * i;
      own().sums[i][lane_index()] = {k[0] * unit, k[1] * unit, k[2] * unit, k[3] * unit};
      own().sums[kHalf + i][lane_index()] = {v[0], v[1], v[2], v[3]};
    }
    if (parts > 1) sync_parts(parts);
    const int rows = (a_.cu_k ? sequence_.k_len : a_.k_tokens) - first_key();
#pragma unroll 1
    for (int piece = own_part(parts); rows > 0 && piece < 2 * kColumns / kPiece; piece += parts) {
      Fragment<kPiece> sum = {};
#pragma unroll 2
      for (int part = 0; part < parts; ++part) {
        const float4* const quads = in_part(&own().sums[4 * piece][lane_index()], part, parts);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float4 x = quads[i * kLanes];
          float* const to = sum.x + 4 * i;
          to[0] += x.x, to[1] += x.y, to[2] += x.z, to[3] += x.w;
        }
      }
      const bool is_key = piece < kColumns / kPiece;
      store(sum, is_key ? a_.scale : a_.dropout.gain, is_key ? call_.dk : call_.dv,
            sequence_.k_start + first_key(), key_head_, rows, piece * kPiece % kColumns,
            is_key ? a_.head_size : a_.value_size);
    }
    leave_parts(parts);
  }

  // Starts to copy the rows and columns that exist. The rest become 0.
  FA_DEVICE void load(Slab& slab, const Rows& t, int token, int head, int rows, int columns) const {
    const int chunk = lane_index() % Slab::kChunks;
    const uint16_t* const first = row_of(t, batch_, token, head) + 8 * chunk;
#pragma unroll 4
    for (int down = 0; down < kWarpRows; down += kLanes / Slab::kChunks) {
      const int row = down + lane_index() / Slab::kChunks;
      copy_chunk(slab.at(row, chunk), first + row * t.token_stride,
                 row < rows && 8 * chunk < columns);
    }
  }

  template <int kWidth>
  FA_DEVICE void store(const Fragment<kWidth>& sums, float factor, const Rows& t, int token,
                       int head, int rows, int column, int columns) const {
    column += first_column_;
    store_fragment<kType>(sums, factor, row_of(t, batch_, token, head) + column, t.token_stride,
                          rows, columns - column);
  }

  template <class Right>
  FA_DEVICE static void add_product(Fragment<kColumns> (&sums)[1], Square square, const Right& b) {
    multiply<kType, kWarpRows>(sums, [&](int /*slab*/, int /*step*/) { return square; }, b);
  }

  FA_DEVICE auto columns_of(const Slab& slab) const {
    return right<Over::kRows>(slab, lane_index(), first_column_);
  }

  // Of 8 x 8 numbers.
  FA_DEVICE static uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  FA_DEVICE static void await_own() {
    commit_copies();
    await_copies<0>();
    sync_warp();
  }

  // 0 where it would be subnormal.
  FA_DEVICE static float power_of_two(int n) { return bit_cast<float>(greater(n + kOne, 0) << 23); }

  // Of the lane's i-th element in a row.
  FA_DEVICE static int column_at(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

  FA_DEVICE static Range warps_of(Range keys) {
    const int end = keys.size() > 0 ? ceil_div(keys.end, kWarpRows) : 0;
    return {uniform(keys.begin / kWarpRows), uniform(end)};
  }

  // The rows of dq, which are 0 in padding.
  FA_DEVICE int query_room() const { return a_.cu_q ? sequence_.q_len : a_.q_tokens; }
  FA_DEVICE int first_key() const { return warp_ * kWarpRows; }
  FA_DEVICE static Space* spaces() { return dynamic_shared<Space>(); }
  FA_DEVICE Space& own() const { return spaces()[warp_]; }

  const ShortBackwardParams& params_;
  const Backward& call_;
  const Attention& a_;
  const Sequence& sequence_;
  const int batch_;
  const int key_head_;
  const int first_column_;
  const int warp_ = warp_index();
  Range visible_[2];  // the queries that see the keys in the lane's rows
  int exponent_ = kHasUnits ? kLeastUnit : kOne;
  Fragment<kColumns> dk_[1] = {};
  Fragment<kColumns> dv_[1] = {};
};

template <class Config>
__global__ void __launch_bounds__(kMostShortWarps* kLanes, Config::kBlocks)
    short_backward_kernel(const __grid_constant__ ShortBackwardParams params) {
  constexpr int kSides = Config::kHeadSize / Config::kColumns;
  __shared__ Sequence sequence;
  const Attention& a = params.call.a;
  const int cluster = static_cast<int>(blockIdx.x) / params.cut.parts;
  const int b = cluster / kSides / params.key_heads;
  // Without lengths, the sequence depends on nothing in memory.
  if (a.has_lengths()) await_predecessor();
  if (threadIdx.x == 0) sequence = read_sequence(a, b);
  if (threadIdx.x / kLanes == 1) prefetch_parameters(params);
  await_predecessor();
  __syncthreads();
  if (any_lane(greater(sequence.q_len, sequence.k_len) > params.most_tokens)) return;
  ShortDifferentiator<Config>(params, sequence, b, cluster / kSides % params.key_heads,
                              cluster % kSides * Config::kColumns)
      .run();
}

template <class Config>
void launch_shortbackward(const Queue& queue, const ShortBackwardParams& params) {
  constexpr int kBytes = sizeof(WarpSpace<Config>);
  static_assert(kBytes == short_warp_bytes(Config::kHeadSize));
  const Attention& a = params.call.a;
  launch<short_backward_kernel<Config>>(
      queue,
      {a.batch * a.k_heads * (Config::kHeadSize / Config::kColumns) * params.cut.parts,
       params.cut.warps * kLanes, greater(params.cut.warps * kBytes, params.cut.least_bytes),
       most_short_bytes(queue), params.cut.parts},
      params);
}

}  // namespace flashattn::gpu::nvidia
