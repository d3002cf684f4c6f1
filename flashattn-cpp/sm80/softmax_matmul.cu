// The product of a softmax with values, on mma.sync.
#include "cuda/softmax/matmul.cuh"
#include "sm80/tile.cuh"

namespace flashattn {
namespace sm80 {
namespace {

using cuda::online::kChannels;
using cuda::online::kSlabs;
using cuda::online::kThreads;

template <Type kType, int kKeys>
struct Values {
  static constexpr bool kWarpsAlone = true;

  Tile<kKeys, kChannels> tile;

  FA_DEVICE void load(const uint16_t* first, int64_t row_stride, int rows, int columns) {
    loader_of<kThreads>(tile, cuda::thread_index(), columns).load(first, row_stride, rows);
  }

  FA_DEVICE static void publish() {}

  template <class Weights>
  FA_DEVICE void add_to(Fragment<kChannels> (&sums)[kSlabs], const Weights& weights) const {
    multiply<kType, kKeys>(sums, weights, right<Over::kRows>(tile, threadIdx.x % cuda::kLanes));
  }
};

}  // namespace
}  // namespace sm80

void cuda::plan_matmul(const SoftmaxMatmul& call, flashattn_plan& plan) {
  online::describe_matmul("mma", call, plan);
}

void cuda::run_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  online::launch_matmul<sm80::Values>(queue, call);
}

}  // namespace flashattn
