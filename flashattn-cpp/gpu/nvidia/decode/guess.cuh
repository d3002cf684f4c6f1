// Lets a worker find its first segment while the previous kernel still runs (programmatic dependent
// launch). That kernel may yet change the lengths, so the search reads a snapshot, verified later.
#pragma once

#include "common/attention.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu::nvidia {

// It lives in a warp's shared memory, and the whole warp makes each call.
template <int kBytes>
class GuessedLengths {
 public:
  FA_DEVICE static bool has_room_for(const Attention& a) { return size(a) <= kRoom; }

  // Takes the snapshot, before the predecessor ends. It bypasses L1, to leave nothing stale there.
  FA_DEVICE void guess(const Attention& a) {
    early_[lane_index()] = late_[lane_index()] = 0;
    for_each_length(a, [&](int i, const int32_t* length) { early_[i] = __ldcg(length); });
    __syncwarp();
  }

  // Points `a` at the snapshot. Faults are written there too, and so fail the comparison.
  FA_DEVICE void stand_in(Attention& a) {
    a.faults = reinterpret_cast<Faults*>(early_);
    for_each_array(a, [&](Ints& array, int first, int) { array = {early_ + first, 1}; });
  }

  // Starts to copy the real lengths, in the current cp.async group, after the predecessor ends.
  FA_DEVICE void fetch_real(const Attention& a) {
    for_each_length(a,
                    [&](int i, const int32_t* length) { copy_async<4>(late_ + i, length, true); });
  }

  // Call it after they have arrived.
  FA_DEVICE bool was_right(const Attention& a) const {
    bool same = true;
#pragma unroll 2
    for (int first = 0; first < size(a); first += kLanes) {
      const int i = lesser(first + lane_index(), size(a) - 1);
      same &= early_[i] == late_[i];
    }
    __syncwarp();  // before keys are copied over the lengths
    return all_lanes(same);
  }

 private:
  static constexpr int kRoom = kBytes / 2 / sizeof(int32_t);
  static_assert(sizeof(Faults) <= kLanes * sizeof(int32_t));

  // Calls use(array, where its copy begins, its size) for those that the call has.
  template <class Call, class Use>
  FA_DEVICE static uint32_t for_each_array(Call& a, const Use& use) {
    uint32_t first = kLanes;
    const auto visit = [&](auto& array, int count) {
      if (!array) return;
      use(array, first, count);
      first += count;
    };
    visit(a.k_len, a.batch);
    visit(a.q_len, a.batch);
    visit(a.cu_q, a.batch + 1);
    visit(a.cu_k, a.batch + 1);
    return first;
  }

  FA_DEVICE static int size(const Attention& a) {
    return lesser<uint32_t>(for_each_array(a, [](const Ints&, int, int) {}), kRoom + 1);
  }

  // Lane l takes the same entries in every call. Lanes past the end are idle.
  template <class Use>
  FA_DEVICE static void for_each_length(const Attention& a, const Use& use) {
    for_each_array(a, [&](const Ints& array, int first, int count) {
#pragma unroll 1
      for (int i = 0; i < count; i += kLanes) {
        if (i + lane_index() < count) use(first + i + lane_index(), &array[i + lane_index()]);
        __syncwarp();
      }
    });
  }

  int32_t early_[kRoom];  // the faults, and from kLanes on the lengths
  int32_t late_[kRoom];
};

}  // namespace flashattn::gpu::nvidia
