// The narrow kernel's shared memory. A stage goes from the loaders to the scorers (Q K^T), the
// weighers (softmax) and the summers (P V), and back.
#pragma once

#include "gpu/nvidia/latent/config.h"
#include "gpu/nvidia/latent/slab.cuh"
#include "gpu/nvidia/sm90/latent/latent.h"
#include "gpu/nvidia/sm90/pipeline.cuh"
#include "gpu/nvidia/sm90/shared_tile.cuh"

namespace flashattn::gpu::nvidia::sm90::narrow {

inline constexpr int kRows = kWarpRows;
inline constexpr int kTeamWarps = 4;  // of the loaders, of the scorers and of the summers

// A step's keys lie in *runs*, each filled by one bulk copy. To avoid bank conflicts ldmatrix takes
// a key from each run, so the products' columns are in that order.
inline constexpr int kRunKeys = 8;

FA_DEVICE unsigned key_of(unsigned column) { return column % 8 * kRunKeys + column / 8; }

// Transposes the scorers' S^T into the weighers' S.
struct alignas(16) Products {
  float x[kRows][kLatentKeys];

  // Swizzled, so that four rows of eight columns fall into different banks.
  FA_DEVICE float& at(unsigned row, unsigned column) { return x[row][column ^ row % 4 * 8]; }
};

// A factor for each row of a slab, by the quad of lanes that holds it.
struct alignas(16) RowFactors {
  Rescale of_quad[kRows / 2];

  FA_DEVICE float& of_row(unsigned row) { return of_quad[row % 8].factor[row / 8]; }
};

// Both products are transposed. This is the tile's row for a lane's elements at(r, i).
FA_DEVICE unsigned tile_row(unsigned i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <Type kCache>
struct Shared {
  using Row = LatentRow<kCache>;
  static constexpr bool kScaled = kCache == Type::kMla656;
  // The channels of a group have one scale, and so share their weights.
  static constexpr int kGroups = kScaled ? kLatentChannels / Mla656::kGroup : 1;
  static constexpr int kWeighers = kScaled ? 2 : 1;  // warps, which divide the groups
  static constexpr int kStages = kScaled ? 4 : 5;
  static constexpr int kJobs = 8;

  struct Stage {
    union {
      Products products;
      SharedTile<kRows, kLatentKeys> weights[kGroups];
    };
    cute::uint128_t runs[kLatentKeys / kRunKeys][kRunKeys * Row::kChunks + 1];

    FA_DEVICE cute::uint128_t* row(unsigned key) {
      return &runs[key / kRunKeys][key % kRunKeys * Row::kChunks];
    }
    FA_DEVICE const float* scales(unsigned key) {
      return reinterpret_cast<const float*>(row(key) + Row::kLatentChunks);
    }
  };

  struct Notes {
    // What to multiply the output by before the step, and after it if it is a job's last.
    RowFactors before[kGroups];
    RowFactors after[kGroups];
    bool missing[kLatentKeys];
  };

  Stage stages[kStages];
  SharedTile<kRows, kLatentChannels + kRotaryChannels> queries;
  RowFactors query_units;
  Notes notes[kStages];
  LatentJob jobs[kJobs];
  JobSearch search;
  Ring<kJobs> job_ring;       // from the scheduler to the summers, a job's last users
  Ring<kStages> row_ring;     // from the loaders to the summers
  Ring<kStages> weight_ring;  // from the scorers to the weighers, whose release the summers await

  FA_DEVICE void init() {
    job_ring.init(kTeamWarps);
    row_ring.init(kTeamWarps, kTeamWarps);
    weight_ring.init(kWeighers, kTeamWarps);
    cutlass::arch::fence_barrier_init();
  }

  FA_DEVICE Stage& stage(uint32_t item) { return stages[row_ring.stage(item)]; }
  FA_DEVICE Notes& notes_of(uint32_t item) { return notes[row_ring.stage(item)]; }

  // Calls work(job, its first item, its steps) for each job. Items count the steps of all of them.
  template <bool kReleases = false, class Work>
  FA_DEVICE void for_each_job(const Work& work) {
    for (uint32_t n = 0, first = 0;; ++n) {
      job_ring.await(n);
      LatentJob& job = jobs[job_ring.stage(n)];
      const int steps = uniform(job.steps);
      if (steps == 0) return;
      work(job, first, steps);
      first += steps;
      if (kReleases) job_ring.release(n);
      __syncwarp();
    }
  }
};

}  // namespace flashattn::gpu::nvidia::sm90::narrow
