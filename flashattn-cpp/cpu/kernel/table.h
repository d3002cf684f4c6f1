// Gathers the kernels of the target that is being compiled.
#pragma once

#include "cpu/kernel/append.h"
#include "cpu/kernel/backward.h"
#include "cpu/kernel/copy.h"
#include "cpu/kernel/decode.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/panel_softmax.h"
#include "cpu/kernel/probs.h"
#include "cpu/kernel/quantize.h"
#include "cpu/kernel/selection.h"
#include "cpu/kernel/softmax_matmul.h"
#include "cpu/kernel/wide.h"

namespace flashattn::cpu::FA_TARGET {

static_assert(kLanes <= kMaxLanes && kPanelRows <= kMaxPanelRows);

// A constant, so that loading the library runs none of the target's instructions.
constexpr Kernels table() noexcept {
  return {kPanelRows,
          forward,
          probs,
          backward,
          decode,
          merge,
          decode_wide,
          merge_wide,
          summarize,
          rank_blocks,
          softmax_matmul,
          softmax_block,
          weigh_piece,
          write_scaled,
          add_scaled,
          [](const Slice& from, float* to) { read_row(from, to); },
          [](const Slice& to, const float* from) { write_row(to, from); },
          copy_transposed,
          measure,
          encode,
          scan_token,
          append};
}

}  // namespace flashattn::cpu::FA_TARGET
