// The shape of a launch.
#pragma once

namespace flashattn::gpu {

struct Grid {
  int blocks;
  int threads;  // in each: whole warps
  int shared_bytes = 0;
  int most_shared_bytes = 0;  // of any launch of the kernel, if they differ
  int cluster = 1;            // the blocks in each; more only with kHasClusters
  // Whether all blocks have to run at once; only with kHasCooperativeLaunch, and not with clusters.
  bool cooperative = false;
};

}  // namespace flashattn::gpu
