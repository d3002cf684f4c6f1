// Split-KV within one launch. The "teams" of a thread block's warps, and the blocks of a cluster,
// take the same rows through different keys, and merge their results through shared memory.
#pragma once

#include "gpu/math/epilogue.cuh"
#include "gpu/math/merge.cuh"
#include "gpu/nvidia/cluster.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

inline constexpr int kMostTeams = 4;

// Eight channels of a row, over all its keys.
struct Merged : MergedRow<8, Units::kNatural> {
  // Normalises them, and stores the row's lse and statistics if they are wanted.
  FA_DEVICE void finish(bool stores_state, const Attention& a, int b, int token, int head) {
    const RowEpilogue finished(a, head, state);
    finished.store(stores_state, a, b, token, head);
    const float gain = a.dropout.gain * finished.key_weight * state.normaliser();
#pragma unroll
    for (float& x : out) x *= gain;
  }
};

// The partial results of a block's warps, in shared memory. Each team has as many rows.
template <int kSize, int kWarps>
class TeamResults {
 public:
  // The lane's row r. `out` is not yet normalised.
  FA_DEVICE void write(int r, SoftmaxState state, Fragment<kSize>& out) {
    Row& row = rows_[warp_index() * kWarpRows + fragment_row(r)];
    const float factor = state.normaliser();
    if (lane_index() % 4 == 0) row.state = state;
#pragma unroll
    for (int i = 0; i < out.kPerRow; i += 2) {
      reinterpret_cast<float2*>(row.quads)[2 * i + lane_index() % 4] = {out.at(r, i) * factor,
                                                                        out.at(r, i + 1) * factor};
    }
  }

  // Calls store(wanted, row, channel, merged) for every 8 channels of the first `rows`, with whole
  // warps. Both `teams` and `parts`, the blocks of the cluster, are powers of two. All these call.
  template <class Store>
  FA_DEVICE void merge(int rows, int teams, const Divisor& parts, const Store& store) const {
    constexpr int kItems = kSize / 8;  // of a row
    const int width = kLanes / parts;
    const int team_rows = kWarps * kWarpRows >> teams / 2;
    sync_parts(parts);
    const Row* const of_part = in_part(rows_, lane_index() * parts / kLanes, parts);
#pragma unroll 1
    for (int first = (warp_index() * parts + own_part(parts)) * width; first < rows * kItems;
         first += kWarps * kLanes) {
      const int item = first + (lane_index() & (width - 1));
      const int row = lesser(item / kItems, rows - 1);
      const int quad = item % kItems * 2;
      SoftmaxState states[kMostTeams];
      float4 quads[kMostTeams][2];
#pragma unroll
      for (int team = 0; team < kMostTeams; ++team) {
        states[team] = SoftmaxState::empty();
        quads[team][0] = quads[team][1] = {};
        if (team >= teams) continue;
        const Row& own = of_part[team * team_rows + row];
        states[team] = own.state;
        quads[team][0] = own.quads[quad];
        quads[team][1] = own.quads[quad + 1];
      }
      Merged merged;
      merged.add(states, [&](int team, int c) { return (&quads[team][c / 4].x)[c % 4]; });
      merged.merge_team(width);
      store(item < rows * kItems && lane_index() < width, row, 4 * quad, merged);
    }
    leave_parts(parts);
  }

 private:
  // The padding spreads the rows over the banks.
  struct alignas(32) Row {
    float4 quads[kSize / 4];
    SoftmaxState state;
  };

  Row rows_[kWarps * kWarpRows];
};

}  // namespace flashattn::gpu::nvidia
