// TMA copies between shared tiles and tensors. One thread starts each.
#pragma once

#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/sm90/pipeline.cuh"
#include "gpu/nvidia/sm90/shared_tile.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The first element of a box, in the coordinates of make_tensor_map.
struct Corner {
  int channel;
  int token;
  int head;
  int batch;

  FA_DEVICE Corner(const Rows& rows, int b, int first_token, int h, int first_channel = 0)
      : channel(first_channel),
        token(first_token),
        head(rows.head_stride != 0 ? h : 0),
        batch(rows.batch_stride != 0 ? b : 0) {}
};

using CacheHint = cute::TMA::CacheHintSm90;

// Loads a box into one of a tile's panels, from a row on. `barrier` counts its bytes as they
// arrive.
template <class Tile>
FA_DEVICE void load_box(Tile& tile, int panel, int row, const CUtensorMap& map, Corner at,
                        Barrier& barrier, CacheHint hint) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&barrier),
                               static_cast<uint64_t>(hint),
                               &tile.panels[panel][row * Tile::kRowBytes],
                               at.channel + panel * kPanelColumns, at.token, at.head, at.batch);
}

// Likewise into each panel.
template <class Tile>
FA_DEVICE void load_rows(Tile& tile, int row, const CUtensorMap& map, Corner at, Barrier& barrier,
                         CacheHint hint) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) load_box(tile, p, row, map, at, barrier, hint);
}

// Completes `barrier` when the tile has arrived.
template <class Tile>
FA_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, Corner at, Barrier& barrier,
                         CacheHint hint) {
  barrier.arrive_and_expect_tx(sizeof tile);
  load_rows(tile, 0, map, at, barrier, hint);
}

// For one warp to load "unclean" tiles, in which rows that no query sees may hold NaN.
class CleanLoader {
 public:
  FA_DEVICE explicit CleanLoader(Barrier& own) : own_(own) {}

  // Calls start(barrier) in all lanes to load the tile. Before `full` completes, the rows that are
  // not `seen` are zeroed, and if the tile `overhangs` its sequence, those from `rows` on.
  template <int kRows, int kColumns, class Start>
  FA_DEVICE void load(SharedTile<kRows, kColumns>& tile, bool overhangs, int rows, SeenKeys seen,
                      Barrier& full, const Start& start) {
    const bool has_gaps = !seen.has_all<kRows>(rows);
    start(overhangs || has_gaps ? own_ : full);
    if (!overhangs && !has_gaps) return;
    await_phase(own_, cleaned_++ % 2);
    if (has_gaps) {
      tile.clear_rows([&](int row) { return row >= rows || !seen.has(row); });
    } else {
      tile.clear_from(rows);
    }
    fence_async_proxy();
    arrive_once(full);
  }

 private:
  Barrier& own_;
  uint32_t cleaned_ = 0;
};

// Brings a tile into the L2 cache.
template <class Tile>
FA_DEVICE void prefetch_tile(const CUtensorMap& map, Corner at) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, at.channel + p * kPanelColumns, at.token, at.head,
                                           at.batch);
  }
}

template <class Tile>
FA_DEVICE void store_tile(const Tile& tile, const CUtensorMap& map, Corner at) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) {
    cute::SM90_TMA_STORE_4D::copy(&map, tile.panels[p], at.channel + p * kPanelColumns, at.token,
                                  at.head, at.batch);
  }
  cute::tma_store_arrive();
}

// Waits until this thread's stores have reached global memory, and so have left their tiles.
FA_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace flashattn::gpu::nvidia::sm90
