// Softmax.merge: combines outputs over disjoint keys by their lse. Up to a warp takes a row.
#include "common/divisor.h"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/softmax/numbers.cuh"
#include "gpu/kernels/softmax/softmax.h"
#include "gpu/math/softmax_state.cuh"

namespace flashattn::gpu {
namespace online {
namespace {

constexpr int kThreads = 256;

// `Channels` are the Numbers that a lane moves at a time.
template <Type kType, class Channels>
FA_DEVICE void merge_row(const Merge& call, int64_t row, int lane, int lanes) {
  const bool exists = row < call.rows.count;
  const auto at = call.rows.offsets(exists ? row : 0);
  const auto* outs = static_cast<const Element<kType>*>(call.outs.data) + at.of[Merge::kOuts];
  auto* out = static_cast<Element<kType>*>(call.out.data) + at.of[Merge::kOut];
  const float* lses = call.lses + at.of[Merge::kLses];
  const Scale unscaled;

  SoftmaxState state = SoftmaxState::empty();
#pragma unroll 1
  for (int64_t part = lane; exists && part < call.parts; part += lanes) {
    state.merge({lses[part * call.lses_part_stride], 1}, unscaled);
  }
  state.merge_lanes(lanes, unscaled);
  const float normaliser = state.normaliser();

  for (int64_t channel = lane * Channels::kSize; exists && channel < call.value_size;
       channel += lanes * Channels::kSize) {
    Channels sum{};
#pragma unroll 2
    for (int64_t part = 0; part < call.parts; ++part) {
      const float lse = lses[part * call.lses_part_stride];
      const auto term =
          Channels::load(outs + part * call.outs_part_stride + channel * call.outs.stride);
      const float probability = state.weight_of(lse, unscaled) * normaliser;
#pragma unroll
      for (int i = 0; i < Channels::kSize; ++i) {
        sum.x[i] = lse == -kInfinity ? sum.x[i] : fmaf(probability, term.x[i], sum.x[i]);
      }
    }
    sum.store(out + channel * call.out.stride);
  }
  sync_warp();  // lse may overwrite a part's
  if (exists && lane == 0 && call.lse != nullptr) {
    call.lse[at.of[Merge::kLse]] = state.lse(unscaled);
  }
}

template <Type kType, int kWidth>
__global__ void __launch_bounds__(kThreads)
    merge_parts_kernel(const __grid_constant__ Merge call, const Divisor lanes,
                       const int64_t first_row) {
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t row = first_row + int64_t{blockIdx.x} * (kThreads / lanes) + thread / lanes;
  await_predecessor();
  merge_row<kType, Numbers<kType, kWidth>>(call, row, thread % lanes, lanes);
}

// Whether all rows consist of aligned chunks.
bool is_chunked(const Merge& call) {
  int64_t steps = call.value_size | (call.parts > 1 ? call.outs_part_stride : 0);
  for (int axis = 0; axis < call.rows.rank; ++axis) {
    steps |= call.rows.strides[axis].of[Merge::kOuts] | call.rows.strides[axis].of[Merge::kOut];
  }
  return steps % chunk_size(call.type) == 0 && call.outs.stride == 1 && call.out.stride == 1 &&
         misalignment(call.outs.data) == 0 && misalignment(call.out.data) == 0;
}

int width_of(const Merge& call) { return is_chunked(call) ? chunk_size(call.type) : 1; }

}  // namespace
}  // namespace online

void plan_merge(const Queue& /*queue*/, const Merge& call, flashattn_plan& plan) {
  add_kernel(plan, {FLASHATTN_KERNEL_MERGE});
  describe(plan, "GPU merge, %s, %d bytes at a time", name_of(call.type),
           online::width_of(call) * bytes_of(call.type));
}

void run_merge(const Queue& queue, const Merge& call, Workspace /*workspace*/) {
  using namespace online;
  if (call.value_size == 0 && call.lse == nullptr) return;
  const OnDevice device(queue);
  const int width = width_of(call);
  // Two iterations per lane halve the repeated work on the lses.
  const Divisor lanes = power_of_two(ceil_div<int64_t>(call.value_size, 2 * width), kLanes);
  const int block_rows = kThreads / lanes;
  in_grids(ceil_div<int64_t>(call.rows.count, block_rows), [&](int64_t first, int blocks) {
    with_type(call.type, [&](auto type) {
      constexpr Type kType = decltype(type)::value;
      const Grid grid{blocks, kThreads};
      const int64_t first_row = first * block_rows;
      if (width == 1)
        return launch<merge_parts_kernel<kType, 1>>(queue, grid, call, lanes, first_row);
      launch<merge_parts_kernel<kType, chunk_size(kType)>>(queue, grid, call, lanes, first_row);
    });
  });
}

}  // namespace flashattn::gpu
