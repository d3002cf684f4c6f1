// Bulk copies between shared tiles and tensors. One thread starts each.
#pragma once

#include "sm90/pipeline.cuh"
#include "sm90/shared_tile.cuh"

namespace flashattn::sm90 {

// The first row of a box, in the coordinates of make_tensor_map.
struct Corner {
  int token;
  int head;
  int batch;

  FA_DEVICE Corner(const Rows& rows, int b, int first_token, int h)
      : token(first_token),
        head(rows.head_stride != 0 ? h : 0),
        batch(rows.batch_stride != 0 ? b : 0) {}
};

using CacheHint = cute::TMA::CacheHintSm90;

// Loads the map's boxes into a tile from a row on. `barrier` counts their bytes as they arrive.
template <class Tile>
FA_DEVICE void load_rows(Tile& tile, int row, const CUtensorMap& map, Corner at, Barrier& barrier,
                         CacheHint hint) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) {
    cute::SM90_TMA_LOAD_4D::copy(
        &map, reinterpret_cast<uint64_t*>(&barrier), static_cast<uint64_t>(hint),
        &tile.panels[p][row * Tile::kRowBytes], p * kPanelColumns, at.token, at.head, at.batch);
  }
}

// Completes `barrier` when the tile has arrived.
template <class Tile>
FA_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, Corner at, Barrier& barrier,
                         CacheHint hint) {
  barrier.arrive_and_expect_tx(sizeof tile);
  load_rows(tile, 0, map, at, barrier, hint);
}

// Brings a tile into the L2 cache.
template <class Tile>
FA_DEVICE void prefetch_tile(const CUtensorMap& map, Corner at) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, p * kPanelColumns, at.token, at.head, at.batch);
  }
}

template <class Tile>
FA_DEVICE void store_tile(const Tile& tile, const CUtensorMap& map, Corner at) {
#pragma unroll
  for (int p = 0; p < Tile::kPanels; ++p) {
    cute::SM90_TMA_STORE_4D::copy(&map, tile.panels[p], p * kPanelColumns, at.token, at.head,
                                  at.batch);
  }
  cute::tma_store_arrive();
}

// Waits until this thread's stores have reached global memory, and so have left their tiles.
FA_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace flashattn::sm90
