// `precision` int8 and fp8: the launches before the 8-bit kernel, which read k and v once. The
// first samples both. The next quantises k less its means, and the last quantise v.
#include <cmath>

#include "gpu/dispatch/carver.h"
#include "gpu/kernels/quantize/passes.cuh"
#include "gpu/nvidia/sm90/eight_bit/precision.h"
#include "gpu/nvidia/sm90/eight_bit/values.h"
#include "gpu/nvidia/sm90/forward/config.h"
#include "gpu/nvidia/sm90/kernels.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

using namespace quantizer;

constexpr int kSampledKeys = 64;
constexpr int kMostKeyThreads = kStepKeys / kHeldRows * kLargestTunedHead / kPieceChannels;
// Values have this much room above the sample's largest. e4m3 keeps its precision down to 2^-9 of
// that one.
constexpr float kValueHeadroom = 32;

// What the kernels read and write.
struct Work {
  Quantize k;
  Quantize v;  // has no codes
  ValueRounding rounding;
};

// As precision.h says.
FA_DEVICE void rotate(Tile& tile) {
  static_assert(kPieceChannels == kRotatedChannels);
#pragma unroll
  for (Piece& piece : tile) {
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) {
      if ((kRotationSigns >> i & 1) != 0) piece.x[i] = -piece.x[i];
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

// Every `step`-th of a team's tokens.
struct Sample {
  int step;
  int count;

  FA_DEVICE explicit Sample(Range tokens)
      : step(greater(ceil_div(tokens.size(), kSampledKeys), 1)),
        count(ceil_div(tokens.size(), step)) {}
};

// Any vector near the mean centres the keys as well, so the mean of a sample will do.
template <Type kInput>
FA_DEVICE void sample_keys(const Team<kInput>& team) {
  const Sample sample(team.tokens);
  Piece sums{};
  add_tokens(team, team.tokens.begin, sample.count, sample.step, sums);
  team.down_columns(sums, Plus{}, [&](int c, float sum) {
    // A key that is not finite spoils only the queries that see it.
    const float mean = sum / static_cast<float>(sample.count);
    factor_of(team.z.means, team.batch, 0, team.head, c) = isfinite(mean) ? mean : 0.0F;
  });
}

template <Type kInput>
FA_DEVICE void sample_values(const Team<kInput>& team, const ValueRounding& rounding) {
  const Sample sample(team.tokens);
  Piece largest{};
  raise_to_tokens(team, team.tokens.begin, sample.count, sample.step, {}, largest);
  team.down_columns(largest, Larger{}, [&](int c, float x) {
    const float limit = kValueHeadroom * x;
    factor_of(rounding.limits, team.batch, 0, team.head, c) = isfinite(limit) ? limit : 0.0F;
    factor_of(rounding.maxima, team.batch, 0, team.head, c) = 0;
  });
}

template <Type kInput>
__global__ void __launch_bounds__(kMostKeyThreads)
    sample_kernel(const __grid_constant__ Work work, const Cut k, const Cut v) {
  await_predecessor();
  const int block = static_cast<int>(blockIdx.x);
  if (block < k.blocks) {
    sample_keys(Team<kInput>(work.k, k, block));
  } else {
    sample_values(Team<kInput>(work.v, v, block - k.blocks), work.rounding);
  }
}

template <Type kInput>
__global__ void __launch_bounds__(kMostKeyThreads, 2)
    key_kernel(const __grid_constant__ Quantize k, const Cut cut) {
  await_predecessor();
  const Team<kInput> team(k, cut, static_cast<int>(blockIdx.x));
  encode_blocks(
      team, [](Tile& tile) { rotate(tile); },
      [&](int block, float scale) {
        factor_of(k.scales, team.batch, team.tokens.begin / kStepKeys + block, team.head, 0) =
            scale / kRotationGain;
      });
}

template <Type kInput>
void launch_passes(const Queue& queue, const Work& work) {
  const Cut heads(work.k, 1);
  launch<sample_kernel<kInput>>(queue, {2 * heads.blocks, kMostKeyThreads}, work, heads,
                                Cut(work.v, 1));
  const Cut steps = Cut::every(kStepKeys, work.k);
  launch<key_kernel<kInput>>(queue, {steps.blocks, threads_for(kStepKeys, work.k.channels)}, work.k,
                             steps);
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

    any.lengths = a.k_len;
    Quantize& k = work.k = with_tokens(any, a.k, a.cu_k, a.k_tokens, a.k_heads, a.head_size);
    k.codes = take(codes, a.cu_k ? 1 : a.batch, a.k_tokens, a.k_heads, a.head_size);
    k.means = take(Type::kFp32, a.batch, 1, a.k_heads, a.head_size);
    k.block = kStepKeys;
    k.scale_blocks = ceil_div(a.k_tokens, kStepKeys);
    if (a.cu_k) {
      // Each sequence may end in a short block, which moves the later ones on by one.
      k.scales = take(Type::kFp32, 1, k.scale_blocks + a.batch, a.k_heads, 1);
      k.scales.batch_stride = 1;
    } else {
      k.scales = take(Type::kFp32, a.batch, k.scale_blocks, a.k_heads, 1);
    }

    work.v = with_tokens(any, a.v, a.cu_k, a.k_tokens, a.k_heads, a.value_size);
    for (Rows* rows : {&work.rounding.limits, &work.rounding.maxima, &work.rounding.scales})
      *rows = take(Type::kFp32, a.batch, 1, a.k_heads, a.value_size);
    void* const values = carver_.take<uint8_t>(TransposedValues(a, nullptr).bytes());

    call = a;
    call.precision = Precision::kExact;
    call.k = k.codes;
    call.v = packed(values, Type::kE4m3, 1, 1, 1, a.value_size);
    call.k_scales = {k.scales, kStepKeys};
    call.v_scales = {work.rounding.scales, kMaxTokens + 1};
    call.key_means = k.means;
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

  static Quantize with_tokens(Quantize z, const Rows& input, Ints offsets, int tokens, int heads,
                              int channels) {
    z.input = input;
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

// The keys that the middle query of a mean sequence sees.
double mean_seen_keys(const Attention& a) {
  const int keys = a.mean_keys();
  const int64_t position = diagonal_of(a, a.mean_queries(), keys) + a.mean_queries() / 2;
  const int64_t band = clamped<int64_t>(position + a.window_right + 1, 0, keys) -
                       clamped<int64_t>(position - a.window_left, 0, keys);
  return static_cast<double>(a.chunk != 0 ? lesser<int64_t>(band, a.chunk / 2) : band);
}

// Whether it beats the exact kernel, by picoseconds that were measured on Hopper.
bool pays(const Queue& queue, const Attention& a) {
  const int size = eight_bit_head_size(a);
  // Small heads are bound by the softmax, and the exact kernel pads some others less.
  if (greater(a.head_size, a.value_size) <= kForwardShapes[kFirstNarrowedShape].head_size ||
      kForwardShapes[choose_forward_shape(a)].value_size < size) {
    return false;
  }
  if (a.batch_invariant) return true;  // the batch must not decide
  const double exact_score = 0.60 / 128 * kForwardShapes[choose_plain_shape(a)].value_size;
  const double own_score =
      (size == 128 ? 0.445 : 0.79) + (a.precision == Precision::kInt8 ? 0.03 : 0);
  constexpr double kQueryNumber = 1.5;
  constexpr double kKeyOrValueNumber = 1.1;
  constexpr double kLaunches = 15e6;

  const double heads = 1.0 * a.batch * a.q_heads;
  const double queries = heads * a.mean_queries();
  const double keys = 1.0 * a.batch * a.k_heads * a.mean_keys();
  const double waves =
      heads * ceil_div(a.mean_queries(), 64 * eight_bit_warpgroups(size)) / queue.multiprocessors;
  // With few tiles, the exact kernel would split their keys to fill the chip.
  const double idleness = waves < 4 ? std::ceil(waves) / waves : 1;
  return queries * mean_seen_keys(a) * (exact_score - own_score * idleness) >
         size * (queries * kQueryNumber + 2 * keys * kKeyOrValueNumber) + kLaunches;
}

Obstacle why_not(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (int64_t{a.batch} * a.k_heads > Cut::kMostBlocks) return {"k", "has too many heads in all"};
  const Work work = Layout(a).work;
  const bool vectors = moves_vectors(work.k) && alignment_obstacle(a.v) == nullptr;
  return {"k or v", vectors ? nullptr : "is not in aligned runs of 16 channels"};
}

Attention prepared_call(const Attention& a, void* workspace) { return Layout(a, workspace).call; }

uint64_t workspace_bytes(const AttentionTask& task) { return Layout(task.call).bytes(); }

void describe_variant(const AttentionTask& task, flashattn_plan& plan) {
  describe(plan, " to %s", name_of(Layout(task.call).call.k.type));
}

void run(const AttentionTask& task, void* workspace) {
  const auto launch =
      task.call.q.type == Type::kFp16 ? launch_passes<Type::kFp16> : launch_passes<Type::kBf16>;
  const Layout layout(task.call, workspace);
  launch(task.queue, layout.work);
  quantize_values(task.queue, task.call, layout.work.rounding,
                  TransposedValues(task.call, layout.call.v.data));
}

}  // namespace

// It does not take probs: those of the exact q and k would not agree with the lse.
AttentionKernel quantize_for_precision() {
  return {.name = "quantize",
          .id = {FLASHATTN_KERNEL_QUANTIZE},
          .accepts = kBasicFeatures,
          .wants = wants,
          .pays = pays,
          .why_not = why_not,
          .prepared_call = prepared_call,
          .workspace_bytes = workspace_bytes,
          .describe = describe_variant,
          .run = run};
}

}  // namespace flashattn::gpu::nvidia::sm90
