// The part of the layer in which blocks work together: kLargestCluster, Mailbox and sync_grid.
#pragma once

#if defined(__CUDACC__)
#include "cuda/cluster.cuh"
#else
#include "rocm/cluster.cuh"
#endif
