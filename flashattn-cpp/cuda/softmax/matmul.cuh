// The product of a softmax with 16-bit values, on tensor cores. Each warp streams the scores of its
// own queries, and the block shares the values.
//
// A plug-in supplies Values<type, keys>, one step's values in shared memory, with:
//   load(first, row_stride, rows, columns)  starts a thread's copies; the rest becomes 0
//   publish()                               comes between their arrival and the block's barrier
//   add_to(sums, weights)                   adds their product with weights(slab, 16 keys' index)
//   kWarpsAlone                             whether a warp may skip add_to while others do not
#pragma once

#include "cuda/launch.cuh"
#include "cuda/softmax/matmul.h"
#include "cuda/softmax/score_tile.cuh"
#include "gpu/softmax/query_tiles.h"
#include "gpu/softmax/running.cuh"

namespace flashattn::cuda::online {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kLanes;
inline constexpr int kSlabs = kLanes / kWarpRows;
inline constexpr int kQueries = kWarps * kLanes;
inline constexpr int kChannels = 128;
inline constexpr int kMostAhead = 2;
// A row's top is raised only for a weight beyond 2 to this power.
inline constexpr float kSlack = 8;

using Tiles = QueryTiles<kQueries, kChannels>;

struct MatmulParams {
  SoftmaxMatmul call;
  Scale scale;
  bool aligned;  // whether all rows of scores start chunks
  int ahead;     // the steps that are being loaded during one
};

// What a block works on. It lives in shared memory, to spare registers.
struct Job {
  QueryTile tile;
  const uint8_t* scores;   // of its first query
  const uint16_t* values;  // its first channel of the first key
  int end;                 // of the keys that it sees

  FA_DEVICE static Job of(const SoftmaxMatmul& call, const QueryTile& tile) {
    return {tile,
            static_cast<const uint8_t*>(call.scores.data) +
                call.scores.offset(tile.batch, tile.queries.begin, tile.head) *
                    bytes_of(call.scores.type),
            static_cast<const uint16_t*>(call.v.data) +
                call.v.offset(tile.batch, 0, tile.head / call.group()) + tile.channels.begin,
            call.visible(tile.queries.end - 1)};
  }
};

// Scores leave their tile at the start of a step, but values stay, and so need one tile more.
inline int shared_bytes(Type scores, int ahead) {
  const int value_bytes = kStepBytes / bytes_of(scores) * kChannels * 2;
  return ahead * kWarps * static_cast<int>(sizeof(ScoreTile)) + (ahead + 1) * value_bytes;
}

template <template <Type, int> class Values, Type kScoreType, Type kType>
class MatmulWorker {
 public:
  FA_DEVICE MatmulWorker(const MatmulParams& params, const Job& job, uint8_t* shared)
      : params_(params),
        call_(params.call),
        job_(job),
        tile_(job.tile),
        own_end_(uniform(rows() > 0 ? call_.visible(first_query() + rows() - 1) : 0)),
        plain_end_(
            uniform(params.scale.sign == 1 && rows() == kLanes ? call_.visible(first_query()) : 0)),
        scores_(job.scores + warp_index() * kLanes * row_bytes()),
        score_tiles_(reinterpret_cast<ScoreTile*>(shared) + warp_index() * params.ahead),
        value_tiles_(
            reinterpret_cast<ValueTile*>(shared + kWarps * params.ahead * sizeof(ScoreTile))) {}

  FA_DEVICE void run() {
    for_each_row([&](int slab, int r) { running_[slab][r] = Running::empty(); });
    const int ahead = params_.ahead;
#pragma unroll 1
    for (int i = 0; i < ahead; ++i) load(i * kKeys, i, i);
    int score_slot = 0;
    int value_slot = 0;
    for (int key = 0; key < uniform(job_.end); key += kKeys) {
      await_step();
      Scores scores[kSlabs];
      read(scores, score_tiles_[score_slot]);
      __syncwarp();
      load(key + ahead * kKeys, score_slot, value_slot == 0 ? ahead : value_slot - 1);
      if (!ValueTile::kWarpsAlone || key < own_end_) {
        prepare(scores, key);
        raise_tops(scores);
        add_values(scores, value_tiles_[value_slot]);
      }
      score_slot = score_slot + 1 == ahead ? 0 : score_slot + 1;
      value_slot = value_slot == ahead ? 0 : value_slot + 1;
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) store(slab);
  }

 private:
  using Scores = RawScores<kScoreType>;
  static constexpr int kScoreBytes = bytes_of(kScoreType);
  static constexpr int kKeys = Scores::kKeys;
  using ValueTile = Values<kType, kKeys>;
  static_assert(sizeof(ValueTile) == kKeys * kChannels * 2);

  FA_DEVICE void load(int key, int score_slot, int value_slot) const {
    if (key < own_end_) {
      const uint8_t* first = scores_ + int64_t{key} * kScoreBytes;
      if (params_.aligned && key + kKeys <= plain_end_) {
        score_tiles_[score_slot].load_whole(lane(), first, row_bytes());
      } else {
        score_tiles_[score_slot].load(lane_index(), first, row_bytes(), rows(),
                                      lesser(own_end_ - key, kKeys) * kScoreBytes);
      }
    }
    if (key < job_.end) {
      value_tiles_[value_slot].load(job_.values + key * call_.v.token_stride, call_.v.token_stride,
                                    job_.end - key, tile_.channels.size());
    }
    commit_copies();
  }

  FA_DEVICE void await_step() const {
    if (params_.ahead == kMostAhead) {
      await_copies<kMostAhead - 1>();
    } else {
      await_copies<0>();
    }
    ValueTile::publish();
    __syncthreads();
  }

  FA_DEVICE void read(Scores (&scores)[kSlabs], const ScoreTile& tile) const {
    if (params_.aligned) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) scores[slab].read(tile, slab * kWarpRows, lane());
      return;
    }
    for_each_row([&](int slab, int r) {
      const int row = row_of(slab, r);
      const auto* chunks = reinterpret_cast<const uint8_t*>(tile.chunks[row]);
      scores[slab].read_row(r, chunks + misalignment(scores_ + row * row_bytes()), lane());
    });
  }

  FA_DEVICE void prepare(Scores (&scores)[kSlabs], int key) const {
    if (key + kKeys <= plain_end_) return;
    for_each_row([&](int slab, int r) {
      const int visible = call_.visible(first_query() + row_of(slab, r));
      scores[slab].prepare(r, params_.scale.sign, visible - key, lane());
    });
  }

  FA_DEVICE void raise_tops(const Scores (&scores)[kSlabs]) {
    float tops[kSlabs][2];
    bool beyond = false;
    for_each_row([&](int slab, int r) {
      tops[slab][r] = scores[slab].row_max(r);
      beyond |= (tops[slab][r] - running_[slab][r].top) * params_.scale.size_log2 > kSlack;
    });
    if (!__any_sync(kAllLanes, beyond)) return;
    for_each_row([&](int slab, int r) {
      out_[slab].scale_row(r, running_[slab][r].raise(max_across<4>(tops[slab][r]), params_.scale));
    });
  }

  FA_DEVICE void add_values(const Scores (&scores)[kSlabs], const ValueTile& values) {
    values.add_to(out_, [&](int slab, int step) {
      PackedFragment<16> square;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = scores[slab].at(r, 4 * step + i);
        running_[slab][r].weigh(x, params_.scale);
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
      const Running row{running_[slab][r].top, sum_across<4>(running_[slab][r].sum)};
      out_[slab].scale_row(r, row.normaliser());
      store_if(reports && fragment_row(r) < left,
               static_cast<float*>(call_.lse.data) +
                   call_.lse.offset(tile_.batch, query + fragment_row(r), tile_.head),
               row.lse(params_.scale));
    }
    store_fragment<kType>(out_[slab], 1,
                          static_cast<uint16_t*>(call_.out.data) +
                              call_.out.offset(tile_.batch, query, tile_.head) +
                              tile_.channels.begin,
                          call_.out.token_stride, left, tile_.channels.size());
  }

  template <class Action>
  FA_DEVICE static void for_each_row(const Action& action) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) action(i / 2, i % 2);
  }

  // Of the warp, like the next two.
  FA_DEVICE int first_query() const {
    return tile_.queries.begin + static_cast<int>(thread_index() / kLanes * kLanes);
  }

  // Those that exist; it may be negative.
  FA_DEVICE int rows() const { return lesser(tile_.queries.end - first_query(), kLanes); }

  FA_DEVICE static int row_of(int slab, int r) { return slab * kWarpRows + fragment_row(r); }

  FA_DEVICE static int lane() { return static_cast<int>(threadIdx.x % kLanes); }

  FA_DEVICE int64_t row_bytes() const { return call_.scores.token_stride * kScoreBytes; }

  const MatmulParams& params_;
  const SoftmaxMatmul& call_;
  const Job& job_;
  const QueryTile& tile_;
  const int own_end_;    // of the keys that the warp sees
  const int plain_end_;  // and that all of a full warp sees, if the scale is positive
  const uint8_t* const scores_;
  ScoreTile* const score_tiles_;
  ValueTile* const value_tiles_;

  Running running_[kSlabs][2];  // with this lane's weights only
  Fragment<kChannels> out_[kSlabs] = {};
};

template <template <Type, int> class Values, Type kScoreType, Type kType>
__global__ void __launch_bounds__(kThreads)
    matmul_kernel(const __grid_constant__ MatmulParams params, const int64_t first_tile) {
  extern __shared__ __align__(1024) uint8_t tiles[];
  __shared__ Job job;
  if (threadIdx.x == 0) {
    job = Job::of(params.call, Tiles::locate(params.call, first_tile + blockIdx.x));
  }
  __syncthreads();
  await_predecessor();
  MatmulWorker<Values, kScoreType, kType>(params, job, tiles).run();
}

inline void describe_matmul(const char* instruction, const SoftmaxMatmul& call,
                            flashattn_plan& plan) {
  add_kernel(plan, 0, "%s softmax matmul, %s scores, %s values, tile %dx%d", instruction,
             name_of(call.scores.type), name_of(call.v.type), kQueries,
             kStepBytes / bytes_of(call.scores.type));
}

template <template <Type, int> class Values>
void launch_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  const bool roomy = shared_bytes(call.scores.type, kMostAhead) + 1024 <= queue.block_shared_bytes;
  const MatmulParams params{call, Scale::of(call.scale), alignment_obstacle(call.scores) == nullptr,
                            roomy ? kMostAhead : 1};
  in_grids(Tiles::count(call), [&](int64_t first, int tiles) {
    const Grid grid{tiles, kThreads, shared_bytes(call.scores.type, params.ahead)};
    with_type(call.scores.type, [&](auto type) {
      constexpr Type kScoreType = decltype(type)::value;
      if (call.v.type == Type::kBf16) {
        launch<matmul_kernel<Values, kScoreType, Type::kBf16>>(queue, grid, params, first);
      } else {
        launch<matmul_kernel<Values, kScoreType, Type::kFp16>>(queue, grid, params, first);
      }
    });
  });
}

}  // namespace flashattn::cuda::online
