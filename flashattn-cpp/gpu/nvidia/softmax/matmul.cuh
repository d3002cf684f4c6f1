// The product of a softmax with 16-bit values, on tensor cores. Each warp streams the scores of its
// own queries, and the block shares the values.
//
// A plug-in supplies Values<type, keys>, one step's values in shared memory, with:
//   load(first, row_stride, rows, columns)  starts a thread's copies; the rest becomes 0
//   publish()                               comes between their arrival and the block's barrier
//   add_to(sums, weights)                   adds their product with weights(slab, 16 keys' index)
//   kWarpsAlone                             whether a warp may skip add_to while others do not
#pragma once

#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/softmax/softmax.h"
#include "gpu/nvidia/softmax/product.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::matmul {

inline constexpr int kMostAhead = 2;

struct MatmulParams {
  SoftmaxMatmul call;
  Scale scale;
  bool aligned;  // whether all rows of scores are aligned to 16 bytes
  int ahead;     // how many steps are in flight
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

// Scores move to registers at the start of a step, but values stay, and so need one stage more.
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
        product_(params.call, params.scale, job.tile),
        own_end_(uniform(
            product_.rows() > 0 ? call_.visible(product_.first_query() + product_.rows() - 1) : 0)),
        scores_(job.scores + warp_index() * kLanes * row_bytes()),
        score_tiles_(reinterpret_cast<ScoreTile*>(shared) + warp_index() * params.ahead),
        value_tiles_(
            reinterpret_cast<ValueTile*>(shared + kWarps * params.ahead * sizeof(ScoreTile))) {}

  FA_DEVICE void run() {
    const int ahead = params_.ahead;
#pragma unroll 1
    for (int i = 0; i < ahead; ++i) load(i * kKeys, i, i);
    int score_stage = 0;
    int value_stage = 0;
    for (int key = 0; key < uniform(job_.end); key += kKeys) {
      await_step();
      Scores scores[kSlabs];
      read(scores, score_tiles_[score_stage]);
      __syncwarp();
      load(key + ahead * kKeys, score_stage, value_stage == 0 ? ahead : value_stage - 1);
      if (!ValueTile::kWarpsAlone || key < own_end_) {
        product_.add(scores, key, value_tiles_[value_stage]);
      }
      score_stage = score_stage + 1 == ahead ? 0 : score_stage + 1;
      value_stage = value_stage == ahead ? 0 : value_stage + 1;
    }
    product_.store();
  }

 private:
  using Product = WarpProduct<kScoreType, kType>;
  using Scores = RawScores<kScoreType>;
  static constexpr int kScoreBytes = bytes_of(kScoreType);
  static constexpr int kKeys = Scores::kKeys;
  using ValueTile = Values<kType, kKeys>;
  static_assert(sizeof(ValueTile) == kKeys * kChannels * 2);

  FA_DEVICE void load(int key, int score_stage, int value_stage) const {
    if (key < own_end_) {
      const uint8_t* first = scores_ + int64_t{key} * kScoreBytes;
      if (params_.aligned && product_.is_plain(key)) {
        score_tiles_[score_stage].load_whole(Product::lane(), first, row_bytes());
      } else {
        score_tiles_[score_stage].load(lane_index(), first, row_bytes(), product_.rows(),
                                       lesser(own_end_ - key, kKeys) * kScoreBytes);
      }
    }
    if (key < job_.end) {
      value_tiles_[value_stage].load(job_.values + key * call_.v.token_stride, call_.v.token_stride,
                                     job_.end - key, job_.tile.channels.size());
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
      for (int slab = 0; slab < kSlabs; ++slab) {
        scores[slab].read(tile, slab * kWarpRows, Product::lane());
      }
      return;
    }
    Product::for_each_row([&](int slab, int r) {
      const int row = Product::row_of(slab, r);
      const auto* chunks = reinterpret_cast<const uint8_t*>(tile.chunks[row]);
      scores[slab].read_row(r, chunks + misalignment(scores_ + row * row_bytes()), Product::lane());
    });
  }

  FA_DEVICE int64_t row_bytes() const { return call_.scores.token_stride * kScoreBytes; }

  const MatmulParams& params_;
  const SoftmaxMatmul& call_;
  const Job& job_;
  Product product_;
  const int own_end_;  // of the keys that the warp sees
  const uint8_t* const scores_;
  ScoreTile* const score_tiles_;
  ValueTile* const value_tiles_;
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

inline Obstacle why_not(const SoftmaxMatmul& call) {
  if (call.keys == 0 || call.value_size == 0) return {"v", "is empty"};
  if (call.value_size % 8 != 0) return {"v's head size", "is not a multiple of 8"};
  if (call.keys > 1 && call.scores.channel_stride != 1) {
    return {"scores", "does not have stride 1 on its last axis"};
  }
  if (const char* why = alignment_obstacle(call.v)) return {"v", why};
  return {"out", alignment_obstacle(call.out)};
}

inline void describe_variant(const MatmulTask& task, flashattn_plan& plan) {
  const SoftmaxMatmul& call = task.call;
  describe(plan, ", %s scores, %s values, tile %dx%d", name_of(call.scores.type),
           name_of(call.v.type), kQueries, kStepBytes / bytes_of(call.scores.type));
}

// Calls action(the scores' type, the values' type), each as a constant.
template <class Action>
void with_types(const SoftmaxMatmul& call, const Action& action) {
  online::with_type(call.scores.type, [&](auto scores) {
    if (call.v.type == Type::kBf16) {
      action(scores, std::integral_constant<Type, Type::kBf16>{});
    } else {
      action(scores, std::integral_constant<Type, Type::kFp16>{});
    }
  });
}

template <template <Type, int> class Values>
void launch_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  const bool roomy = shared_bytes(call.scores.type, kMostAhead) + 1024 <= queue.block_shared_bytes;
  const MatmulParams params{call, Scale::of(call.scale), alignment_obstacle(call.scores) == nullptr,
                            roomy ? kMostAhead : 1};
  online::in_grids(Tiles::count(call), [&](int64_t first, int tiles) {
    const Grid grid{tiles, kThreads, shared_bytes(call.scores.type, params.ahead)};
    with_types(call, [&](auto scores, auto values) {
      launch<matmul_kernel<Values, decltype(scores)::value, decltype(values)::value>>(
          queue, grid, params, first);
    });
  });
}

}  // namespace flashattn::gpu::nvidia::matmul
