// What the forward kernel's warps share.
#pragma once

#include "gpu/nvidia/sm90/forward/feed.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config>
struct ForwardShared : Feed<Config> {
  using OutputTile = SharedTile<kWarpRows, Config::kStagedColumns>;
  struct NoTile {};

  SharedTile<Config::kBlockKeys, Config::kValueSize> v[Config::kStages];
  std::conditional_t<Config::kStagedOutput, OutputTile, NoTile> out[Config::kConsumerWarps];
  Barrier last_values;  // for a block of values that needs cleaning before consumers see it
  Barrier bias_loaded[Config::kConsumerWarps];

  FA_DEVICE void init() {
    last_values.init(1);
    if constexpr (Config::kMayStageBias) {
      for (Barrier& barrier : bias_loaded) barrier.init(1);
    }
    this->init_feed();
  }
};

}  // namespace flashattn::gpu::nvidia::sm90
