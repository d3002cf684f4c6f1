// The shape of a launch.
#pragma once

namespace flashattn::gpu {

struct Grid {
  int blocks;
  int threads;  // per block: whole warps
  int shared_bytes = 0;
  int most_shared_bytes = 0;  // the most of any launch of this kernel, if they differ
  int cluster = 1;            // blocks per cluster; over 1 only with kHasClusters
  // Whether all blocks have to run at once; only with kHasCooperativeLaunch, and not with clusters.
  bool cooperative = false;
};

}  // namespace flashattn::gpu
