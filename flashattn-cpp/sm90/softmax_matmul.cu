// The product of a softmax with values, on wgmma.
#include "cuda/softmax/matmul.cuh"
#include "sm90/wgmma.cuh"

namespace flashattn {
namespace sm90 {
namespace {

using cuda::online::kChannels;
using cuda::online::kSlabs;
using cuda::online::kThreads;

template <Type kType, int kKeys>
struct Values {
  static constexpr bool kWarpsAlone = false;

  SharedTile<kKeys, kChannels> tile;

  FA_DEVICE void load(const uint16_t* first, int64_t row_stride, int rows, int columns) {
    constexpr int kGroups = kChannels / 8;
    const auto row = static_cast<int>(threadIdx.x / kGroups);
    const auto group = static_cast<int>(threadIdx.x % kGroups);
    auto* to = reinterpret_cast<uint8_t*>(&tile.at(row, group));
    const uint16_t* from = first + (row * row_stride + 8 * group);
#pragma unroll
    for (int down = 0; down < kKeys; down += kThreads / kGroups) {
      cuda::copy_async<16>(to + down * tile.kRowBytes, from + down * row_stride,
                           row < rows - down && 8 * group < columns);
    }
  }

  FA_DEVICE static void publish() { publish_shared_writes(); }

  // One slab's product runs while the next one's weights are made.
  template <class Weights>
  FA_DEVICE void add_to(cuda::Fragment<kChannels> (&sums)[kSlabs], const Weights& weights) const {
    cuda::PackedFragment<kKeys> packed[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < kKeys / wgmma::kDepth; ++step) {
        const auto square = weights(slab, step);
#pragma unroll
        for (int i = 0; i < 4; ++i) packed[slab].x[4 * step + i] = square.x[i];
      }
      wgmma::start<kType>(sums[slab], packed[slab], wgmma::columns_of(tile), true);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) wgmma::finish<0>(sums[slab]);
  }
};

}  // namespace
}  // namespace sm90

void cuda::plan_matmul(const SoftmaxMatmul& call, flashattn_plan& plan) {
  online::describe_matmul("wgmma", call, plan);
}

void cuda::run_matmul(const Queue& queue, const SoftmaxMatmul& call) {
  online::launch_matmul<sm90::Values>(queue, call);
}

}  // namespace flashattn
