// Merges the results of attention over disjoint keys, a row at a time.
#include <algorithm>

#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/processor.h"
#include "cpu/softmax_state.h"

namespace flashattn::cpu {
namespace {

constexpr int64_t kChannels = 512;  // at once

// The output may alias a part, so it is written only after all parts are read.
void merge_row(const Merge& m, const Kernels& simd, int64_t row) {
  const auto at = m.rows.offsets(row);
  const auto state_of = [&](int64_t part) {
    return SoftmaxState::of_lse(m.lses[at.of[Merge::kLses] + part * m.lses_part_stride]);
  };
  SoftmaxState whole;
  for (int64_t part = 0; part < m.parts; ++part) whole.add(state_of(part));

  alignas(64) float sums[kChannels];
  alignas(64) float values[kChannels];
  for (int64_t first = 0; first < m.value_size; first += kChannels) {
    const auto count = static_cast<int>(lesser(kChannels, m.value_size - first));
    std::fill_n(sums, round_up(count, kMaxLanes), 0.0F);
    std::fill(values + count, values + round_up(count, kMaxLanes), 0.0F);
    for (int64_t part = 0; part < m.parts; ++part) {
      const SoftmaxState state = state_of(part);
      if (state.is_empty()) continue;
      const int64_t start = at.of[Merge::kOuts] + part * m.outs_part_stride;
      simd.read(slice_of(m.outs, m.type, start, first, count), values);
      simd.add_scaled(sums, values, count, whole.factor_for(state));
    }
    simd.write(slice_of(m.out, m.type, at.of[Merge::kOut], first, count), sums);
  }
  if (m.lse != nullptr) m.lse[at.of[Merge::kLse]] = whole.lse();
}

}  // namespace

void plan_merge(const Queue& /*queue*/, const Merge& m, flashattn_plan& plan) {
  add_kernel(plan, {FLASHATTN_KERNEL_MERGE});
  describe(plan, "cpu %s %s, merge", instruction_set(), name_of(m.type));
}

void merge(const Queue& /*queue*/, const Merge& m, Workspace workspace) {
  const Kernels& simd = kernels();
  // In multiply-adds; a part's weight costs about as much as 128 channels.
  const double work =
      8 * static_cast<double>(m.parts + 1) * static_cast<double>(m.value_size + 128);
  parallel_for(m.rows.count, work, workspace, 0,
               [&](int64_t row, float* /*scratch*/) { merge_row(m, simd, row); });
}

}  // namespace flashattn::cpu
