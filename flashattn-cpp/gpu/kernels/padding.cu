// Blanks padding rows. Several blocks divide a batch entry, and kRowLanes lanes take a row.
#include "common/padding.h"
#include "gpu/device/launch.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/padding.h"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kRowsAtOnce = kThreads / kRowLanes;

// With `in_vectors`, out's rows are written 16 bytes at a time.
__global__ void __launch_bounds__(kThreads)
    padding_kernel(const __grid_constant__ Attention a, int blocks_per_entry, bool in_vectors) {
  await_predecessor();
  const int entry = static_cast<int>(blockIdx.x) / blocks_per_entry;
  const int lane = static_cast<int>(threadIdx.x) % kRowLanes;
  const Range used = queries_in_use(a, entry);
  const int64_t rows = int64_t{a.q_tokens - used.size()} * a.q_heads;
  for (int64_t row = blockIdx.x % blocks_per_entry * kRowsAtOnce + threadIdx.x / kRowLanes;
       row < rows; row += blocks_per_entry * kRowsAtOnce) {
    const int token = used.nth_outside(static_cast<int>(row / a.q_heads));
    const int head = static_cast<int>(row % a.q_heads);
    if (lane == 0) blank_statistics(a, entry, token, head);
    if (in_vectors) {
      auto* out = reinterpret_cast<uint4*>(a.out.row<uint16_t>(entry, token, head));
      for (int i = lane; i < a.value_size / 8; i += kRowLanes) out[i] = uint4{};
    } else {
      clear_row(a.out, entry, token, head, a.value_size, lane, kRowLanes);
    }
  }
}

}  // namespace

void blank_padding(const Queue& queue, const Attention& a) {
  const OnDevice device(queue);
  const auto blocks_per_entry = static_cast<int>(
      lesser<int64_t>(ceil_div<int64_t>(int64_t{a.q_tokens} * a.q_heads, kRowsAtOnce),
                      ceil_div(8 * queue.multiprocessors, q_entries(a))));
  const bool in_vectors =
      bytes_of(a.out.type) == 2 && a.value_size % 8 == 0 && alignment_obstacle(a.out) == nullptr;
  launch<padding_kernel>(queue, {q_entries(a) * blocks_per_entry, kThreads}, a, blocks_per_entry,
                         in_vectors);
}

}  // namespace flashattn::gpu
