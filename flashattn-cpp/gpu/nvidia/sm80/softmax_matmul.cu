// The product of a softmax with values, on mma.sync.
#include "gpu/nvidia/sm80/kernels.h"
#include "gpu/nvidia/softmax/matmul.cuh"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {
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

void run(const MatmulTask& task, void* /*workspace*/) {
  matmul::launch_matmul<Values>(task.queue, task.call);
}

}  // namespace

MatmulKernel softmax_matmul() {
  return {.name = "mma.sync softmax matmul",
          .id = {FLASHATTN_KERNEL_SOFTMAX_MATMUL, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .why_not = matmul::why_not,
          .describe = matmul::describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm80
