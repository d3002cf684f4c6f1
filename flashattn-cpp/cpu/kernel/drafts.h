// The drafts of a tree among the keys of a decoding tile.
#pragma once

#include "common/tree_mask.h"
#include "cpu/kernel/quad.h"

namespace flashattn::cpu::FA_TARGET {

// Both take scores in a quad's order: a lane for each row, then for each key.

// How far each key is stored beyond its position.
__attribute__((noinline)) inline void measure_leads(const TreeMask& tree, Range keys,
                                                    Floats* leads) {
  for (int i = 0; i < keys.size(); ++i) {
    const auto lead = static_cast<float>(keys.begin + i - tree.position_of(keys.begin + i));
    for (int row = 0; row < kQuadRows; ++row) {
      leads[i / kVectorKeys][i % kVectorKeys * kQuadRows + row] = lead;
    }
  }
}

// Masks the drafts from which a row's query does not descend.
__attribute__((noinline)) inline void hide_other_branches(const TreeMask& tree, const int* queries,
                                                          int first_key, Floats* scores) {
  for (int row = 0; row < kQuadRows; ++row) {
    const uint64_t lineage = tree.lineage(queries[row], first_key);
    for (int i = 0; i < kDecodeKeys; ++i) {
      if ((lineage >> i & 1) != 0) continue;
      scores[i / kVectorKeys][i % kVectorKeys * kQuadRows + row] = -kInfinity;
    }
  }
}

}  // namespace flashattn::cpu::FA_TARGET
