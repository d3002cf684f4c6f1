// How the rows of a softmax are divided among threads.
#pragma once

#include "common/divisor.h"
#include "gpu/kernels/softmax/softmax.h"

namespace flashattn::gpu::online {

// What holds a row.
enum class Scope : int32_t { kBlock, kCluster, kGrid };

// A row is cut into slices, one for each of `parts` teams in as many blocks. A team takes its
// slice in pieces that fit its stash. A block has several teams only if there is one part.
struct Division {
  Scope scope;
  Divisor parts;
  Divisor team;    // its threads
  int teams;       // in a block
  int64_t groups;  // of `parts` blocks; those of a cooperative grid take rows in turn
  // All three count numbers, and are whole chunks.
  int64_t slice;
  int64_t old_slice;
  int stash;
};

// The most shared memory that a block's stashes may take.
inline int stash_limit(const Queue& queue) { return queue.block_shared_bytes - 1024; }

Division divide_rows(const Queue& queue, const RowSoftmax& call);

}  // namespace flashattn::gpu::online
