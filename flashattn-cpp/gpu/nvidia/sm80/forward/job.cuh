// The forward kernel's job: a tile of queries, and its walk through the keys.
#pragma once

#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/sm80/choice.h"
#include "gpu/nvidia/sm80/forward/shared.cuh"

namespace flashattn::gpu::nvidia::sm80 {

template <class Config>
struct alignas(kForwardJobBytes) QueryJob : KeyWalk, QueryRows<Config, ForwardParams> {
  using Params = ForwardParams;
  using Base = QueryRows<Config, Params>;
  using Base::batch, Base::head, Base::sequence;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr bool kStridesThroughKeys = true;  // without pages, rather than find each row
  static constexpr bool kDropsQuickly =
      Config::kFeatured && Config::kHeadSize <= kLargestDroppingHead;

  MapRow kept;

  FA_DEVICE static QueryJob at(const Params& params, int position) {
    const Attention& a = params.a;
    const TileId id = params.schedule.tiling.locate(a, position);
    QueryJob job{{},
                 {params.schedule.tiling.sequence(a, id.batch),
                  id.batch,
                  id.head,
                  id.index * Config::kTileRows,
                  {}}};
    auto [seen, unmasked] = job.sight(params, 0, Config::kTileRows);
    if constexpr (Config::kFeatured) job.kept = params.schedule.row_of(a, id);
    if (Config::kFeatured && job.kept) {
      const Range span = job.kept.span();
      seen = {greater(seen.begin, span.begin * kBlockKeys),
              lesser(seen.end, span.end * kBlockKeys)};
    }
    job.template plan<kBlockKeys>(a, job.sequence, id.batch, id.head / a.group(), seen, unmasked);
    if (Config::kFeatured && a.dropout) job.nonce = a.dropout.nonce(id.batch, id.head);
    if (kDropsQuickly && !only_drops(a)) job.quick = {0, 0};
    return job;
  }

  FA_DEVICE static bool has_row(int /*row*/) { return true; }

  // Where a warp is in the tile map.
  struct Walk {
    MapWalk map;    // after look_ahead, at the next block
    bool is_plain;  // the current one
    bool hides;     // whether that needs more than its bias
  };

  FA_DEVICE void begin(Walk& walk, int key) const { walk.map.enter(kept, key / kBlockKeys); }

  // Starts a step of the warp whose rows begin at `row`, and returns the next step's first key.
  FA_DEVICE int look_ahead(const Params& params, Walk& walk, int row, int key, int end) const {
    const Attention& a = params.a;
    walk.is_plain = walk.map.is_plain();
    if (!walk.is_plain) {
      walk.hides = this->hides_keys(a, key);
      if (a.bias.data != nullptr)
        prefetch_bias(a, this->query(row + lane_index() % (Config::kSlabs * kWarpRows)), key);
    }
    return kBlockKeys * walk.map.after(kept, key / kBlockKeys, ceil_div(end, kBlockKeys));
  }

  // Into L1, during the product.
  FA_DEVICE void prefetch_bias(const Attention& a, int own_query, int key) const {
#pragma unroll
    for (int column = 0; column < kBlockKeys; column += 32) {
      prefetch_element(a.bias, batch, head, own_query, lesser(key + column, sequence.k_len - 1));
    }
  }

  FA_DEVICE void make_scores(const Params& params, Fragment<kBlockKeys>& scores, int row, int key,
                             const Walk& walk) const {
    const Attention& a = params.a;
    Base::make_scores(params, scores, row, key, walk.is_plain, walk.hides);
    if (a.kept && splits_tiles(a.kept, Config::kTileRows, kBlockKeys))
      hide_blocks(scores, a, sequence, batch, head, this->first_query + row, key);
  }
};

}  // namespace flashattn::gpu::nvidia::sm80
