// The quantiser: the means if they are wanted, and then one pass over the input for blocks of
// tokens, or two for scales that span sequences.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/quantize/passes.cuh"
#include "gpu/kernels/quantize/quantize.h"

namespace flashattn::gpu {
namespace quantizer {
namespace {

constexpr int kThreads = 128;
// Sums are split into about this many parts in all, which bounds their workspace.
constexpr int kSumBlocks = 2048;

FA_DEVICE void write_mean(const Quantize& z, int b, int head, int channel, float sum,
                          Range tokens) {
  factor_of(z.means, b, 0, head, channel) = sum / static_cast<float>(greater(tokens.size(), 1));
}

// Writes the means; with several parts, each part's sums instead, along the token axis of `sums`.
template <Type kInput>
__global__ void __launch_bounds__(kThreads)
    sum_kernel(const __grid_constant__ Quantize z, const Cut cut, const Rows sums) {
  await_predecessor();
  const Team<kInput> team(z, cut, static_cast<int>(blockIdx.x));
  Piece own{};
  team.for_each_run(team.tile_tokens(), [&](int /*index*/, Range run) {
    add_tokens(team, run.begin, run.size(), 1, own);
  });
  team.down_columns(own, Plus{}, [&](int c, float sum) {
    if (team.parts == 1) return write_mean(z, team.batch, team.head, c, sum, team.tokens);
    factor_of(sums, team.batch, team.part, team.head, c) = sum;
  });
}

// A warp adds up the parts of one channel.
__global__ void __launch_bounds__(kThreads)
    mean_kernel(const __grid_constant__ Quantize z, const Rows sums, int parts) {
  await_predecessor();
  const int number = static_cast<int>(blockIdx.x) * (kThreads / kLanes) + warp_index();
  const int channel = number % z.channels;
  const int head = number / z.channels % z.heads;
  const int b = number / z.channels / z.heads;
  if (b >= z.batch) return;
  float sum = 0;
  for (int part = lane_index(); part < parts; part += kLanes) {
    sum += factor_of(sums, b, part, head, channel);
  }
  sum = sum_across<kLanes>(sum);
  if (lane_index() == 0) write_mean(z, b, head, channel, sum, read_tokens(z, b));
}

template <Type kInput>
__global__ void __launch_bounds__(kMostThreads)
    block_kernel(const __grid_constant__ Quantize z, const Cut cut) {
  await_predecessor();
  const Team<kInput> team(z, cut, block_from_end());
  const auto record = [&](int block, float scale) {
    factor_of(z.scales, team.batch, block, team.head, 0) = scale;
  };
  encode_blocks(team, [](Tile& /*tile*/) {}, record);
  if (team.part != 0) return;
  for (unsigned unused = ceil_div(team.tokens.size(), z.block) + threadIdx.x;
       unused < static_cast<unsigned>(z.scale_blocks); unused += blockDim.x) {
    record(static_cast<int>(unused), 1);
  }
}

template <Type kInput>
__global__ void __launch_bounds__(kThreads)
    survey_kernel(const __grid_constant__ Quantize z, const Cut cut, const Rows maxima) {
  await_predecessor();
  survey(Team<kInput>(z, cut, static_cast<int>(blockIdx.x)), maxima);
}

template <Type kInput>
__global__ void __launch_bounds__(kThreads)
    sequence_kernel(const __grid_constant__ Quantize z, const Cut cut, const Rows maxima) {
  await_predecessor();
  encode_sequence(Team<kInput>(z, cut, block_from_end()), maxima);
}

Cut cut_for_sums(const Quantize& z) {
  const int tiles = ceil_div(z.tokens, tile_tokens(kThreads, z.channels));
  return {z, lesser(kSumBlocks / z.batch / z.heads, ceil_div(tiles, kSurveyTiles))};
}

// The sums and the maxima use the same workspace, one after the other.

uint64_t sums_bytes(const Quantize& z) {
  const Cut cut = cut_for_sums(z);
  return z.means.data != nullptr && cut.parts > 1 ? sizeof(float) * cut.blocks * z.channels : 0;
}

uint64_t maxima_bytes(const Quantize& z) {
  return z.block == 0 ? sizeof(float) * z.scale_batch * z.scale_heads * z.scale_channels : 0;
}

uint64_t workspace_bytes(const Quantize& z) { return greater(sums_bytes(z), maxima_bytes(z)); }

template <Type kInput>
void run(const Queue& queue, const Quantize& z, void* workspace) {
  if (z.means.data != nullptr) {
    const Cut cut = cut_for_sums(z);
    const int parts = cut.parts;
    const Rows sums = packed(workspace, Type::kFp32, z.batch, parts, z.heads, z.channels);
    launch<sum_kernel<kInput>>(queue, {cut.blocks, kThreads}, z, cut, sums);
    if (parts > 1) {
      const int blocks = ceil_div(z.batch * z.heads * z.channels, kThreads / kLanes);
      launch<mean_kernel>(queue, {blocks, kThreads}, z, sums, parts);
    }
  }
  if (z.block != 0) {
    const Cut cut = Cut::every(z.block, z);
    return launch<block_kernel<kInput>>(queue, {cut.blocks, threads_for(z.block, z.channels)}, z,
                                        cut);
  }
  const Rows maxima =
      packed(workspace, Type::kFp32, z.scale_batch, 1, z.scale_heads, z.scale_channels);
  clear_memory(queue, workspace, maxima_bytes(z));
  const int tile = tile_tokens(kThreads, z.channels);
  const Cut first = Cut::every(kSurveyTiles * tile, z);
  const Cut second = Cut::every(kEncodeTiles * tile, z);
  launch<survey_kernel<kInput>>(queue, {first.blocks, kThreads}, z, first, maxima);
  launch<sequence_kernel<kInput>>(queue, {second.blocks, kThreads}, z, second, maxima);
}

}  // namespace
}  // namespace quantizer

void plan_quantize(const Queue& /*queue*/, const Quantize& z, flashattn_plan& plan) {
  const bool vectors = quantizer::moves_vectors(z);
  add_kernel(plan, {FLASHATTN_KERNEL_QUANTIZE}, quantizer::workspace_bytes(z));
  describe(plan, "%sGPU quantize %s to %s, passes: %d", vectors ? "" : "general ",
           name_of(z.input.type), name_of(z.codes.type),
           (z.block != 0 ? 1 : 2) + (z.means.data != nullptr ? 1 : 0));
  if (vectors) return;
  std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason, "%s",
                z.input.type == Type::kFp32
                    ? "the type is fp32, not fp16 or bf16"
                    : "rows of input and codes are not aligned runs of a multiple of 16 channels");
}

void quantize(const Queue& queue, const Quantize& z, Workspace workspace) {
  using namespace quantizer;
  const OnDevice device(queue);
  require_workspace(workspace, workspace_bytes(z));
  if (!moves_vectors(z)) return run<Type::kFp32>(queue, z, workspace.data);
  if (z.input.type == Type::kFp16) return run<Type::kFp16>(queue, z, workspace.data);
  run<Type::kBf16>(queue, z, workspace.data);
}

}  // namespace flashattn::gpu
