// One warp's softmax and product with values, however its operands are loaded.
#pragma once

#include "gpu/kernels/softmax/query_tiles.h"
#include "gpu/math/softmax_state.cuh"
#include "gpu/nvidia/softmax/score_tile.cuh"

namespace flashattn::gpu::nvidia::matmul {

using online::QueryTile;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kSlabs = kLanes / kWarpRows;
inline constexpr int kQueries = kWarps * kLanes;
inline constexpr int kChannels = 128;
// Lazy rescaling: row_max is raised only for a weight beyond 2 to this power.
inline constexpr float kSlack = 8;

using Tiles = online::QueryTiles<kQueries, kChannels>;

template <Type kScoreType, Type kType>
class WarpProduct {
 public:
  using Scores = RawScores<kScoreType>;
  static constexpr int kKeys = Scores::kKeys;

  FA_DEVICE WarpProduct(const SoftmaxMatmul& call, const Scale& scale, const QueryTile& tile)
      : call_(call),
        scale_(scale),
        tile_(tile),
        plain_end_(uniform(scale.sign == 1 && rows() == kLanes ? call.visible(first_query()) : 0)) {
    for_each_row([&](int slab, int r) { states_[slab][r] = SoftmaxState::empty(); });
  }

  // Takes the step from `key` on. See matmul.cuh for what `values` offers.
  template <class ValueTile>
  FA_DEVICE void add(Scores (&scores)[kSlabs], int key, const ValueTile& values) {
    prepare(scores, key);
    rescale_lazily(scores);
    add_values(scores, values);
  }

  FA_DEVICE void store() {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) store(slab);
  }

  // Whether the warp is full, all of it sees the step, and the scale is positive.
  FA_DEVICE bool is_plain(int key) const { return key + kKeys <= plain_end_; }

  template <class Action>
  FA_DEVICE static void for_each_row(const Action& action) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) action(i / 2, i % 2);
  }

  // This and the next three describe the warp's rows.
  FA_DEVICE int first_query() const {
    return tile_.queries.begin + static_cast<int>(thread_index() / kLanes * kLanes);
  }

  // Those that exist; it may be negative.
  FA_DEVICE int rows() const { return lesser(tile_.queries.end - first_query(), kLanes); }

  FA_DEVICE static int row_of(int slab, int r) { return slab * kWarpRows + fragment_row(r); }

  FA_DEVICE static int lane() { return static_cast<int>(threadIdx.x % kLanes); }

 private:
  FA_DEVICE void prepare(Scores (&scores)[kSlabs], int key) const {
    if (is_plain(key)) return;
    for_each_row([&](int slab, int r) {
      const int visible = call_.visible(first_query() + row_of(slab, r));
      scores[slab].prepare(r, scale_.sign, visible - key, lane());
    });
  }

  FA_DEVICE void rescale_lazily(const Scores (&scores)[kSlabs]) {
    float own_max[kSlabs][2];
    bool beyond = false;
    for_each_row([&](int slab, int r) {
      own_max[slab][r] = scores[slab].row_max(r);
      beyond |= (own_max[slab][r] - states_[slab][r].row_max) * scale_.size_log2 > kSlack;
    });
    if (!__any_sync(kAllLanes, beyond)) return;
    for_each_row([&](int slab, int r) {
      out_[slab].scale_row(r, states_[slab][r].raise(max_across<4>(own_max[slab][r]), scale_));
    });
  }

  template <class ValueTile>
  FA_DEVICE void add_values(const Scores (&scores)[kSlabs], const ValueTile& values) {
    values.add_to(out_, [&](int slab, int step) {
      PackedFragment<16> square;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = scores[slab].at(r, 4 * step + i);
        states_[slab][r].weigh(x, scale_);
        square.at(r, 0) = pack<kType>(x[0], x[1]);
        square.at(r, 1) = pack<kType>(x[2], x[3]);
      }
      return square;
    });
  }

  FA_DEVICE void store(int slab) {
    const int query = first_query() + slab * kWarpRows;
    const int left = rows() - slab * kWarpRows;
    const bool reports = call_.lse.data != nullptr && tile_.channels.begin == 0 && lane() % 4 == 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SoftmaxState row{states_[slab][r].row_max, sum_across<4>(states_[slab][r].row_sum)};
      out_[slab].scale_row(r, row.normaliser());
      store_if(reports && fragment_row(r) < left,
               static_cast<float*>(call_.lse.data) +
                   call_.lse.offset(tile_.batch, query + fragment_row(r), tile_.head),
               row.lse(scale_));
    }
    store_fragment<kType>(out_[slab], 1,
                          static_cast<uint16_t*>(call_.out.data) +
                              call_.out.offset(tile_.batch, query, tile_.head) +
                              tile_.channels.begin,
                          call_.out.token_stride, left, tile_.channels.size());
  }

  const SoftmaxMatmul& call_;
  const Scale& scale_;
  const QueryTile& tile_;
  const int plain_end_;

  SoftmaxState states_[kSlabs][2];  // with this lane's weights only
  Fragment<kChannels> out_[kSlabs] = {};
};

}  // namespace flashattn::gpu::nvidia::matmul
