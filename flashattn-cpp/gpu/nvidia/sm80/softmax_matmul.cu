// The product of a softmax with values, on mma.sync.
#include "gpu/nvidia/sm80/tile.cuh"
#include "gpu/nvidia/softmax/matmul.cuh"

namespace flashattn::gpu::nvidia {
namespace sm80 {
namespace {

using matmul::kChannels;
using matmul::kSlabs;
using matmul::kThreads;

template <Type kType, int kKeys>
struct Values {
  static constexpr bool kWarpsAlone = true;

  Tile<kKeys, kChannels> tile;

  FA_DEVICE void load(const uint16_t* first, int64_t row_stride, int rows, int columns) {
    loader_of<kThreads>(tile, thread_index(), columns).load(first, row_stride, rows);
  }

  FA_DEVICE static void publish() {}

  template <class Weights>
  FA_DEVICE void add_to(Fragment<kChannels> (&sums)[kSlabs], const Weights& weights) const {
    multiply<kType, kKeys>(sums, weights, right<Over::kRows>(tile, threadIdx.x % kLanes));
  }
};

}  // namespace
}  // namespace sm80

void plan_matmul(const SoftmaxMatmul& call, flashattn_plan& plan) {
  matmul::describe_matmul("mma", call, plan);
}

void run_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  matmul::launch_matmul<sm80::Values>(queue, call);
}

}  // namespace flashattn::gpu::nvidia
