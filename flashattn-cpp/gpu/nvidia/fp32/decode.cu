// fp32 decoding. A block is a split-KV worker with one slab, whose rows are a group's heads.
#include "gpu/kernels/decode/decode.h"
#include "gpu/kernels/decode/results.cuh"
#include "gpu/kernels/decode/segments.cuh"
#include "gpu/nvidia/fp32/attend.cuh"
#include "gpu/nvidia/fp32/calls.h"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia::fp32 {
namespace {

template <int kIndex>
struct DecodeConfig {
  using QueryRows = TileRows;
  static constexpr Shape kShape = kDecodeShapes[kIndex];
  static constexpr bool kEager = true;
  static constexpr bool kMayDrop = false;
  static_assert(kShape.rows == kDecodeRows);
};

// What outlasts the main loop lives here, to leave it the registers.
template <class Config>
struct DecodeShared {
  AttendShared<Config> attend;
  Progress progress;  // where the search for the next segment goes on
  int partial;  // the first row of the tile's partial result, or -1 if the block has all of it
  bool has_good_pages;
};

using Search = Segments<Keys::kChunksAndBlocks>;

// Describes the block's next segment, if it has one.
template <class Config>
FA_DEVICE bool find_job(const DecodeParams& params, int slot, int column,
                        DecodeShared<Config>& shared) {
  const Attention& a = params.a;
  const Split& split = params.split;
  Search search(a, split, slot, column, shared.progress);
  Segment s;
  if (!all_lanes(search.next(s))) return false;
  const Range keys = split.keys(s.sequence, s.tile, s.steps);
  // A bad page that only another tile of the sequence reads empties this one too.
  const Range checked =
      s.sequence.q_len > split.tile_tokens ? s.sequence.keys_of_any({0, s.sequence.q_len}) : keys;
  const bool good =
      all_threads(!a.pages || check_pages(a, s.batch, checked, static_cast<int>(threadIdx.x),
                                          Config::kShape.threads()));
  if (threadIdx.x == 0) {
    const int part = slot - s.parts.first_slot;
    const TileRows rows = split.rows(s.batch, s.sequence, s.tile, column);
    shared.attend.job = {s.sequence, rows, split.key_head(column), good ? keys : Range{0, 0}};
    shared.progress = search.progress();
    shared.partial = s.parts.count > 1 ? partial_row(params, s.parts, part, column) : -1;
    shared.has_good_pages = good;
    if (part > 0) params.partials.notes[blockIdx.x] = {rows, s.parts};
  }
  __syncthreads();
  return true;
}

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.blocks)
    fp32_decode_kernel(const __grid_constant__ DecodeParams params) {
  auto& shared = *dynamic_shared<DecodeShared<Config>>();
  const Partials& partials = params.partials;
  // Neighbouring blocks take the heads of the same tokens, which lie side by side in most caches.
  const int slot = static_cast<int>(blockIdx.x) / params.split.columns;
  const int column = static_cast<int>(blockIdx.x) % params.split.columns;
  prefetch_plain_parameters(params);
  await_predecessor();
  const Progress start = Search(params.a, params.split, slot, column).progress();
  if (threadIdx.x == 0) {
    shared.progress = start;
    if (partials.notes != nullptr) partials.notes[blockIdx.x].parts.count = 0;
  }
  __syncthreads();
  while (find_job(params, slot, column, shared)) {
    Attender<Config> attender(params.a, shared.attend);
    attender.attend();
    if (shared.partial < 0) {
      attender.store_results();
      continue;
    }
    attender.for_each_row([&](int row, SoftmaxState state, const auto& store) {
      const int at = shared.partial + row;
      store(partials.outputs + int64_t{at} * params.a.value_size, 1);
      store_partial_state(threadIdx.x % 4 == 0, partials, at, state, shared.has_good_pages);
    });
  }
}

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params) {
  const Grid grid{params.split.slots * params.split.columns, Config::kShape.threads(),
                  sizeof(DecodeShared<Config>)};
  launch<fp32_decode_kernel<Config>>(queue, grid, params);
}

DecodeVariant choose_variant(const Queue& queue, const Attention& a) {
  return with_shape<kDecodeShapes>(a, [&](auto index) {
    using Config = DecodeConfig<decltype(index)::value>;
    constexpr Shape kShape = Config::kShape;
    constexpr int kBytes = sizeof(DecodeShared<Config>);
    const int resident = queue.multiprocessors * blocks_that_fit(queue, kBytes, kShape.blocks);
    return DecodeVariant{
        launch_decode<Config>,
        {tile_group(a), kShape.rows, tile_tokens(a), 1, kShape.columns, 0, resident, 1},
        kShape.head_size,
        kBytes};
  });
}

// Whether a call has so few rows for its keys that forward's tiles would leave most of a GPU idle.
// Splitting the keys then gains more than reading them again for every 16 rows loses.
bool is_thin(const Attention& a) {
  constexpr int kMostRows = 8192;
  constexpr int kLeastKeys = 1024;
  const int64_t tokens = int64_t{a.q_tokens} * (a.cu_q ? 1 : a.batch);
  return !a.batch_invariant && tokens <= kMostRows / a.q_heads &&
         a.k_tokens / (a.cu_k ? a.batch : 1) >= kLeastKeys;
}

}  // namespace

AttentionKernel decode() {
  AttentionKernel kernel =
      decoding<choose_variant>("fp32 mma.sync decode", FLASHATTN_INSTRUCTIONS_MMA_SYNC,
                               kFeatures + Features{Feature::kPages, Feature::kProbs});
  kernel.wants = [](const Attention& a) {
    return is_fp32(a) && (may_have_few_queries(a) || is_thin(a));
  };
  kernel.pays = [](const Queue& queue, const Attention& a) { return !beats_decoding(queue, a); };
  kernel.most_queries = [](const Attention& a) {
    return is_thin(a) ? kMaxTokens : most_decoded_queries(a);
  };
  return kernel;
}

}  // namespace flashattn::gpu::nvidia::fp32
