// The kernel that copies rows between a caller's tensor and its packed twin in the workspace.
#pragma once

#include "common/backend.h"

namespace flashattn::gpu::nvidia {

// Which of a tensor's tokens are copied.
enum class Tokens { kAll, kQueries, kKeys };

struct Repacking {
  Rows given;
  Rows packed;  // its rows are padded with zeros to a multiple of 8 channels; may be bf16 for fp32
  Tokens which;
  int entries;  // of the batch axis, or sequences if only their tokens are copied
  int tokens;   // of an entry, at most
  int heads;
  int channels;
  // If the keys are paged: the twin's table, which packing fills in. Each of its entries has a page
  // of its own, or none where the caller's has none.
  Matrix<int32_t> table;
};

void pack_rows(const Queue& queue, const Attention& a, const Repacking& tensor);
void unpack_rows(const Queue& queue, const Attention& a, const Repacking& tensor);

}  // namespace flashattn::gpu::nvidia
