// Where a job's blocks of K or of V come from: one TMA box each, or several from a paged cache.
#pragma once

#include "gpu/nvidia/sm90/tma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The whole warp makes each call. It has a step's time for a block's boxes, and beside wgmma a read
// of shared memory takes a tenth of that. So it keeps what it needs of the job in registers.
template <class Params>
class BlockSource {
 public:
  template <class JobType>
  FA_DEVICE BlockSource(const Params& params, const JobType& job, const Rows& rows,
                        const CUtensorMap& map)
      : params_(params),
        rows_(rows),
        map_(map),
        sequence_(job.sequence),
        batch_(uniform(job.batch)),
        origin_(rows, batch_, uniform(job.sequence.k_start), uniform(job.key_head)),
        hint_(job.cache_hint()) {}

  // Loads the n-th block of a ring once its stage is free.
  template <int kKeys, int kColumns, int kStages>
  FA_DEVICE void load(SharedTile<kKeys, kColumns>& tile, int key, Ring<kStages>& ring, uint32_t n,
                      Barrier& barrier) {
    if (!params_.a.pages) {
      Corner corner = origin_;
      corner.token += key;
      ring.acquire(n);
      if (cute::elect_one_sync()) load_tile(tile, map_, corner, barrier, hint_);
    } else if (params_.box_rows <= kUsualPage) {
      load_boxes<kKeys / kUsualPage>(tile, key, ring, n, barrier);
    } else {
      load_boxes<1>(tile, key, ring, n, barrier);
    }
  }

 private:
  static constexpr int kUsualPage = 16;
  static constexpr int kNoPage = -1;  // out of bounds, where TMA reads zeros

  // One lane starts kAtOnce boxes in a row. If each lane started its own, ptxas would loop over
  // them and wait for each. box_rows is a power of two.
  template <int kAtOnce, int kKeys, int kColumns, int kStages>
  FA_DEVICE void load_boxes(SharedTile<kKeys, kColumns>& tile, int key, Ring<kStages>& ring,
                            uint32_t n, Barrier& barrier) {
    const int box_rows = params_.box_rows;
#pragma unroll 1
    for (int row = 0; row < kKeys; row += kAtOnce * box_rows) {
      const unsigned first = (key + row) >> highest_one(box_rows);
      if (first / kLanes != run_) look_up(first / kLanes);
      Slot slots[kAtOnce];
      int token = (key + row) % params_.a.pages.size;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        slots[i] = {shuffle(own_page_, first + i), token};
        token = token + box_rows == params_.a.pages.size ? 0 : token + box_rows;
      }
      if (row == 0) ring.acquire(n);
      if (cute::elect_one_sync()) {
        if (row == 0) barrier.arrive_and_expect_tx(sizeof tile);
        // In this order neighbouring boxes have registers of their own, and do not wait. More than
        // two panels would run out of them.
#pragma unroll(kColumns <= 2 * kPanelColumns ? 2 : 1)
        for (int panel = 0; panel < tile.kPanels; ++panel) {
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            Corner corner = origin_;
            corner.batch = slots[i].page;
            corner.token = slots[i].token;
            load_box(tile, panel, row + i * box_rows, map_, corner, barrier, hint_);
          }
        }
      }
      __syncwarp();
    }
  }

  // Each lane finds the page of one of an aligned run of boxes, if a query sees it.
  FA_DEVICE void look_up(unsigned run) {
    const int key = static_cast<int>(run * kLanes + lane_index()) * params_.box_rows;
    const bool is_seen = overlap({key, key + params_.box_rows}, sequence_.seen_keys()).size() > 0;
    own_page_ =
        is_seen ? Corner(rows_, params_.a.pages.slot(batch_, key).page, 0, 0).batch : kNoPage;
    run_ = run;
    __syncwarp();
  }

  const Params& params_;
  const Rows& rows_;
  const CUtensorMap& map_;
  const Sequence& sequence_;
  const int batch_;
  const Corner origin_;  // of the first key, unless it is paged
  const CacheHint hint_;
  unsigned run_ = UINT32_MAX;
  int own_page_ = kNoPage;
};

}  // namespace flashattn::gpu::nvidia::sm90
