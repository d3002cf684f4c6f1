// The forward kernel's shared memory.
#pragma once

#include "gpu/nvidia/sm90/forward/pipelines.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

template <class Config, class JobType = Job>
struct ForwardShared : Pipelines<Config, JobType> {
  // A warp's rows of the output, or else of the bias.
  union Staging {
    SharedTile<kWarpRows, Config::kStagedColumns> out;
    SharedTile<kWarpRows, Config::kStagesBias ? Config::kBlockKeys : kPanelColumns> bias;
    SharedTile<kWarpRows, Config::kStagesBias ? 2 * Config::kBlockKeys : kPanelColumns> fp32_bias;
  };
  struct NoStaging {};

  SharedTile<Config::kBlockKeys, Config::kValueColumns> v[Config::kStages];
  std::conditional_t<Config::kStagedOutput, Staging, NoStaging> staging[Config::kConsumerWarps];
  Barrier last_values;  // the CleanLoader's
  Barrier bias_loaded[Config::kConsumerWarps];

  FA_DEVICE void init() {
    last_values.init(1);
    if constexpr (Config::kStagesBias) {
      for (Barrier& barrier : bias_loaded) barrier.init(1);
    }
    this->init_rings();
  }
};

}  // namespace flashattn::gpu::nvidia::sm90
