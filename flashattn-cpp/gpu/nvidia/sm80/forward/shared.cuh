// The forward kernel's shared memory.
#pragma once

#include "gpu/nvidia/query_rows.cuh"
#include "gpu/nvidia/sm80/forward/forward.h"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// What every kind of job says about its keys.
struct KeyWalk {
  Range keys;  // that any of its rows sees
  // The keys of the quick steps: unmasked blocks, after every row has seen a key.
  Range quick;
  // The head's first key and value, in its sequence or else in page 0.
  const uint16_t* k;
  const uint16_t* v;

  template <int kBlockKeys>
  FA_DEVICE void plan(const Attention& a, const Sequence& sequence, int batch, int key_head,
                      Range seen, Range unmasked) {
    keys = seen;
    quick = {(unmasked.begin / kBlockKeys + 1) * kBlockKeys,
             unmasked.end / kBlockKeys * kBlockKeys};
    // Statistics need the true maximum.
    if (quick.size() == 0 || a.row_max.data != nullptr) quick = {0, 0};
    k = row_of(a.k, a.pages ? 0 : batch, sequence.k_start, key_head);
    v = row_of(a.v, a.pages ? 0 : batch, sequence.k_start, key_head);
  }
};

template <class Config, class Job>
struct ForwardShared {
  using QueryTile = Tile<Config::kTileRows, Config::kHeadSize>;

  struct Stage {
    Tile<Config::kBlockKeys, Config::kHeadSize> k;
    Tile<Config::kBlockKeys, Config::kValueSize> v;
  };

  struct Queries {
    uint8_t before[Config::kQueryOffset];
    QueryTile tile;
  };

  union {
    Stage stages[Config::kStages];
    Queries queries;
  };
  Job job;
};

}  // namespace flashattn::gpu::nvidia::sm80
