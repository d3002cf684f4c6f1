// `precision` int8 and fp8. Three launches come before the 8-bit kernel. The first estimates the
// keys' means. The second quantises q, and k less those means, and finds the largest values. The
// third quantises v.
#include "gpu/dispatch/carver.h"
#include "gpu/kernels/quantize/passes.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/precision.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace {

using namespace quantizer;

constexpr int kKeyBlock = 64;
constexpr int kSampledKeys = 256;
constexpr int kSampleThreads = 512;
constexpr int kValueThreads = 128;
constexpr int kMostMainThreads = kKeyBlock / kHeldRows * kLargestTunedHead / kPieceChannels;

// What the kernels read and write.
struct Work {
  Quantize q, k, v;
  Rows product_offsets;
  Rows value_maxima;
  int group;
};

// Multiplies each piece by kGain times an orthogonal matrix: fixed signs, then Hadamard's. Doing so
// to both q and k keeps their products, and spreads the few large channels that models have.
struct Rotation {
  static constexpr float kGain = 4;
  static constexpr unsigned kSigns = 0x93C5;

  FA_DEVICE void operator()(Tile& tile) const {
#pragma unroll
    for (Piece& piece : tile) {
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i) {
        if ((kSigns >> i & 1) != 0) piece.x[i] = -piece.x[i];
      }
#pragma unroll
      for (int step = 1; step < kPieceChannels; step *= 2) {
#pragma unroll
        for (int i = 0; i < kPieceChannels; ++i) {
          if ((i & step) != 0) continue;
          const float partner = piece.x[i | step];
          piece.x[i | step] = piece.x[i] - partner;
          piece.x[i] += partner;
        }
      }
    }
  }
};

// Any vector near the mean centres the keys as well, so the mean of a strided sample will do.
template <Type kInput>
__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(const __grid_constant__ Work work, const Cut cut) {
  await_predecessor();
  const Team<kInput> team(work.k, cut, static_cast<int>(blockIdx.x));
  const int step = team.tokens.size() / kSampledKeys + 1;
  const int count = ceil_div(team.tokens.size(), step);
  Piece sums{};
  add_tokens(team, team.tokens.begin, count, step, sums);
  team.down_columns(sums, Plus{}, [&](int c, float sum) {
    // A key that is not finite spoils only the queries that see it.
    const float mean = sum / static_cast<float>(count);
    factor_of(work.k.means, team.batch, 0, team.head, c) = isfinite(mean) ? mean : 0.0F;
  });
  if (const int c = static_cast<int>(threadIdx.x); c < work.v.channels) {
    factor_of(work.value_maxima, team.batch, 0, team.head, c) = 0;
  }
}

// Each query has a scale of its own.
template <Type kInput>
FA_DEVICE void encode_queries(const Team<kInput>& team, const Work& work) {
  const Piece means = team.read_means(work.k.means, team.head / work.group);
  team.for_each_run(team.tile_tokens(), [&](int /*index*/, Range run) {
    Tile tile;
    team.load(tile, run.begin, run.size(), {});
    float offsets[kHeldRows] = {};
#pragma unroll
    for (int r = 0; r < kHeldRows; ++r) {
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i)
        offsets[r] = fmaf(tile[r].x[i], means.x[i], offsets[r]);
    }
    Rotation{}(tile);
#pragma unroll
    for (int r = 0; r < kHeldRows; ++r) {
      const float offset = team.across_row(offsets[r], Plus{});
      const float scale = scale_for(team.z.codes.type,
                                    team.across_row(tile[r].largest(team.z.codes.type), Larger{}));
      team.store(tile, r, run.begin, run.size(), all_of(1 / scale));
      const int token = run.begin + team.row(r);
      if (token >= run.end || !team.leads_row()) continue;
      factor_of(team.z.scales, team.batch, token, team.head, 0) = scale / Rotation::kGain;
      factor_of(work.product_offsets, team.batch, token, team.head, 0) = offset;
    }
  });
}

template <Type kInput>
FA_DEVICE void encode_keys(const Team<kInput>& team) {
  encode_blocks(team, Rotation{}, [&](int block, float scale) {
    factor_of(team.z.scales, team.batch, team.tokens.begin / kKeyBlock + block, team.head, 0) =
        scale / Rotation::kGain;
  });
}

template <Type kInput>
__global__ void __launch_bounds__(kMostMainThreads, 2)
    main_kernel(const __grid_constant__ Work work, const Cut q, const Cut k, const Cut v) {
  await_predecessor();
  const int block = static_cast<int>(blockIdx.x);
  if (block < q.blocks) {
    encode_queries(Team<kInput>(work.q, q, block), work);
  } else if (block < q.blocks + k.blocks) {
    encode_keys(Team<kInput>(work.k, k, block - q.blocks));
  } else {
    survey(Team<kInput>(work.v, v, block - q.blocks - k.blocks), work.value_maxima);
  }
}

template <Type kInput>
__global__ void __launch_bounds__(kValueThreads)
    value_kernel(const __grid_constant__ Work work, const Cut cut) {
  await_predecessor();
  encode_sequence(Team<kInput>(work.v, cut, block_from_end()), work.value_maxima);
}

template <Type kInput>
void launch_passes(const Queue& queue, const Work& work) {
  const Cut heads(work.k, 1);
  launch<sample_kernel<kInput>>(queue, {heads.blocks, kSampleThreads}, work, heads);

  const int threads = threads_for(kKeyBlock, work.k.channels);
  const Cut q = Cut::every(tile_tokens(threads, work.q.channels), work.q);
  const Cut k = Cut::every(kKeyBlock, work.k);
  const Cut v = Cut::every(kSurveyTiles * tile_tokens(threads, work.v.channels), work.v);
  launch<main_kernel<kInput>>(queue, {q.blocks + k.blocks + v.blocks, threads}, work, q, k, v);

  const Cut values = Cut::every(kEncodeTiles * tile_tokens(kValueThreads, work.v.channels), work.v);
  launch<value_kernel<kInput>>(queue, {values.blocks, kValueThreads}, work, values);
}

// The tensors in a workspace, and the 8-bit call over them.
class Layout {
 public:
  explicit Layout(const Attention& a, void* workspace = nullptr) : carver_(workspace) {
    const Type codes = a.precision == Precision::kInt8 ? Type::kInt8 : Type::kE4m3;
    // The 8-bit kernel reports bad lengths, under the names that they have in attention.
    Quantize any{};
    any.batch = a.batch;
    any.faults = carver_.take<Faults>(1);

    any.lengths = a.q_len;
    Quantize& q = work.q = with_tokens(any, a.q, a.cu_q, a.q_tokens, a.q_heads, a.head_size, codes);
    q.scales = take(Type::kFp32, a.cu_q ? 1 : a.batch, a.q_tokens, a.q_heads, 1);
    work.product_offsets = take(Type::kFp32, a.cu_q ? 1 : a.batch, a.q_tokens, a.q_heads, 1);
    work.group = a.group();

    any.lengths = a.k_len;
    Quantize& k = work.k = with_tokens(any, a.k, a.cu_k, a.k_tokens, a.k_heads, a.head_size, codes);
    k.means = take(Type::kFp32, a.batch, 1, a.k_heads, a.head_size);
    k.block = kKeyBlock;
    k.scale_blocks = ceil_div(a.k_tokens, kKeyBlock);
    if (a.cu_k) {
      // Each sequence may end in a short block, which moves the later ones on by one.
      k.scales = take(Type::kFp32, 1, k.scale_blocks + a.batch, a.k_heads, 1);
      k.scales.batch_stride = 1;
    } else {
      k.scales = take(Type::kFp32, a.batch, k.scale_blocks, a.k_heads, 1);
    }

    Quantize& v = work.v =
        with_tokens(any, a.v, a.cu_k, a.k_tokens, a.k_heads, a.value_size, Type::kE4m3);
    v.scales = take(Type::kFp32, a.batch, 1, a.k_heads, a.value_size);
    v.scale_batch = a.batch;
    v.scale_heads = a.k_heads;
    v.scale_channels = a.value_size;
    work.value_maxima = take(Type::kFp32, a.batch, 1, a.k_heads, a.value_size);

    call = a;
    call.precision = Precision::kExact;
    call.q = q.codes;
    call.k = k.codes;
    call.v = v.codes;
    call.q_scales = {q.scales, 1};
    call.k_scales = {k.scales, kKeyBlock};
    call.v_scales = {v.scales, kMaxTokens + 1};
    call.product_offsets = work.product_offsets;
  }

  Work work{};
  Attention call{};

  uint64_t bytes() const { return carver_.bytes(); }

 private:
  Rows take(Type type, int batch, int tokens, int heads, int channels) {
    void* const data = carver_.take<uint8_t>(static_cast<uint64_t>(batch) * tokens * heads *
                                             channels * bytes_of(type));
    return packed(data, type, batch, tokens, heads, channels);
  }

  Quantize with_tokens(Quantize z, const Rows& input, Ints offsets, int tokens, int heads,
                       int channels, Type codes) {
    z.input = input;
    z.codes = take(codes, offsets ? 1 : z.batch, tokens, heads, channels);
    z.offsets = offsets;
    z.tokens = tokens;
    z.heads = heads;
    z.channels = channels;
    return z;
  }

  Carver carver_;
};

// A server's step (a ragged q over a cache) stays exact, so that its short sequences are decoded.
bool wants(const Attention& a) {
  return (a.precision == Precision::kInt8 || a.precision == Precision::kFp8) &&
         !(a.cu_q && a.k_len);
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (int64_t{a.batch} * a.q_heads > Cut::kMostBlocks) return {"q", "has too many heads in all"};
  const Work work = Layout(a).work;
  const bool vectors = moves_vectors(work.q) && moves_vectors(work.k) && moves_vectors(work.v);
  return {"q, k or v", vectors ? nullptr : "is not in aligned runs of 16 channels"};
}

Attention prepared_call(const Attention& a, void* workspace) { return Layout(a, workspace).call; }

uint64_t workspace_bytes(const AttentionTask& task) { return Layout(task.call).bytes(); }

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  describe(plan, " to %s", name_of(Layout(task.call).call.q.type));
}

void run(const AttentionTask& task, void* workspace) {
  const auto launch =
      task.call.q.type == Type::kFp16 ? launch_passes<Type::kFp16> : launch_passes<Type::kBf16>;
  launch(task.queue, Layout(task.call, workspace).work);
}

}  // namespace

// It does not take probs: those of the exact q and k would not agree with the lse.
AttentionKernel quantize_for_precision() {
  return {.name = "quantize",
          .id = {FLASHATTN_KERNEL_QUANTIZE},
          .accepts = kBasicFeatures,
          .wants = wants,
          .why_not = why_not,
          .prepared_call = prepared_call,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia
