// The forward kernel's shared memory.
#pragma once

#include "gpu/nvidia/sm80/forward/forward.h"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// A tile of queries in one head.
struct alignas(kForwardJobBytes) QueryJob {
  Sequence sequence;
  int batch;
  int head;
  int first_query;
  Range keys;  // that any of its queries sees
  // The keys of the quick steps: unmasked blocks, after every query has seen a key.
  Range quick;
  // The head's first key and value, in its sequence or else in page 0.
  const uint16_t* k;
  const uint16_t* v;
  MapRow kept;

  // `count` queries from a row of the tile on. Rows past the last query repeat it, unstored.
  FA_DEVICE Range queries(int row, int count) const {
    return {lesser(first_query + row, sequence.q_len - 1),
            lesser(first_query + row + count, sequence.q_len)};
  }

  FA_DEVICE Range keys_of_row(int row) const { return sequence.keys_of(queries(row, 1).begin); }
};

template <class Config>
FA_DEVICE void describe_job(const ForwardParams& params, int position, QueryJob& described) {
  constexpr int kBlockKeys = Config::kBlockKeys;
  const Attention& a = params.a;
  const TileId id = params.schedule.tiling.locate(a, position);
  QueryJob job{params.schedule.tiling.sequence(a, id.batch), id.batch, id.head,
               id.index * Config::kTileRows};
  const Range queries = job.queries(0, Config::kTileRows);
  const Range unmasked = job.sequence.keys_of_all(queries);
  job.keys = job.sequence.keys_of_any(queries);
  if constexpr (Config::kFeatured) job.kept = params.schedule.row_of(a, id);
  if (Config::kFeatured && job.kept) {
    const Range span = job.kept.span();
    job.keys = {greater(job.keys.begin, span.begin * kBlockKeys),
                lesser(job.keys.end, span.end * kBlockKeys)};
  }
  job.quick = {(unmasked.begin / kBlockKeys + 1) * kBlockKeys,
               unmasked.end / kBlockKeys * kBlockKeys};
  // Statistics need the true maximum.
  if (job.quick.size() == 0 || a.row_max.data != nullptr) job.quick = {0, 0};
  const int page = a.pages ? 0 : id.batch;
  job.k = row_of(a.k, page, job.sequence.k_start, id.head / a.group());
  job.v = row_of(a.v, page, job.sequence.k_start, id.head / a.group());
  described = job;
}

template <class Config>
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
  QueryJob job;
};

}  // namespace flashattn::gpu::nvidia::sm80
