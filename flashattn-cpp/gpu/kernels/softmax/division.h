// How the rows of a softmax are divided among threads.
#pragma once

#include "common/divisor.h"
#include "gpu/kernels/softmax/softmax.h"

namespace flashattn::gpu::online {

// What one row is spread over.
enum class Scope : int32_t { kBlock, kCluster, kGrid };

// A row is split into `parts` slices, each for a team of threads in a different block. A team takes
// its slice in pieces that fit its "stash", its buffer in shared memory. A block has several teams
// only if there is one part.
struct Division {
  Scope scope;
  Divisor parts;
  Divisor team;    // threads per team
  int teams;       // in a block
  int64_t groups;  // of `parts` blocks; those of a cooperative grid take rows in turn
  // All three count elements, and are whole chunks.
  int64_t slice;
  int64_t old_slice;
  int stash;
};

// The most shared memory that a block's stashes may take.
inline int stash_limit(const Queue& queue) { return queue.block_shared_bytes - 1024; }

Division divide_rows(const Queue& queue, const RowSoftmax& call);

}  // namespace flashattn::gpu::online
