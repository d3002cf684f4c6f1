// A decoding worker's shared memory.
#pragma once

#include "gpu/nvidia/decode/decode.h"
#include "gpu/nvidia/decode/guess.cuh"
#include "gpu/nvidia/mma.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
struct Stage {
  using Tile = SwizzledTile<Config::kStepKeys, Config::kRowBytes>;
  Tile k, v;
};

template <class Config, bool kQuantised = Config::kQuantised>
struct SharedScales {};

template <class Config>
struct SharedScales<Config, true> {
  // Where k or v has a scale for each token.
  float k_scales[Config::kStages][Config::kStepKeys];
  float v_scales[Config::kStages][Config::kStepKeys];
  // Of the values.
  float channel_scales[Config::kHeadSize];
  float channel_zeros[Config::kHeadSize];
};

template <class Config>
struct WorkerShared : SharedScales<Config> {
  using QueryTile = SwizzledTile<kDecodeRows, 2 * Config::kHeadSize>;
  static_assert(sizeof(QueryTile) <= sizeof(Stage<Config>));

  // Queries kept in shared memory have their own buffer. Those kept in registers pass through the
  // last stage, before its first keys are loaded.
  static constexpr int kQueryOffset =
      (Config::kStages - Config::kQueriesInRegisters) * sizeof(Stage<Config>);

  union {
    Stage<Config> stages[Config::kStages];
    GuessedLengths<sizeof(Stage<Config>)> lengths;
    uint8_t bytes[kQueryOffset + sizeof(QueryTile)];
  };
  Slot slots[Config::kStages][kLanes];  // of the keys that each stage takes next

  FA_DEVICE QueryTile& queries() { return reinterpret_cast<QueryTile&>(bytes[kQueryOffset]); }
};

// The shared-memory address of a lane's 16-byte chunk, and of others at fixed distances. The
// swizzle is linear, so most of each distance becomes an immediate offset.
template <class Tile>
struct TilePlace {
  uint32_t address;

  FA_DEVICE static TilePlace of(Tile& tile, unsigned row, unsigned chunk) {
    return {cute::cast_smem_ptr_to_uint(&tile.at(row, chunk))};
  }

  // `rows` and `chunks` are constants, and share no bit with the place's own.
  FA_DEVICE uint32_t after(unsigned rows, unsigned chunks) const {
    const unsigned distance = 16 * Tile::index(rows, chunks);
    return (address ^ distance % 128) + distance / 128 * 128;
  }
};

// Waits for all of the warp's copies.
FA_DEVICE void drain_copies() {
  commit_copies();
  await_copies<0>();
  __syncwarp();
}

}  // namespace flashattn::gpu::nvidia
