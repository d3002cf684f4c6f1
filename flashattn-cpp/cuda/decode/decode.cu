#include "cuda/decode/decode.h"

namespace flashattn::cuda {
namespace {

constexpr int kMostWorkers = 1 << 26;  // so that the rows of their partial results fit an int

using Launcher = void (*)(const Queue&, const DecodeParams&);

template <Type kCache>
Launcher launcher_of_size(int head_size) {
  if (head_size == 64) return launch_decode<DecodeConfig<kCache, 64>>;
  if (head_size == 128) return launch_decode<DecodeConfig<kCache, 128>>;
  return launch_decode<DecodeConfig<kCache, 256>>;
}

Launcher launcher(DecodeShape shape) {
  switch (shape.cache) {
    case Type::kBf16:
      return launcher_of_size<Type::kBf16>(shape.head_size);
    case Type::kFp16:
      return launcher_of_size<Type::kFp16>(shape.head_size);
    case Type::kUint4x2:
      return launcher_of_size<Type::kUint4x2>(shape.head_size);
    case Type::kE4m3:
      return launcher_of_size<Type::kE4m3>(shape.head_size);
    case Type::kE5m2:
      return launcher_of_size<Type::kE5m2>(shape.head_size);
    default:
      return launcher_of_size<Type::kUint8>(shape.head_size);
  }
}

DecodeShape choose_shape(const Attention& a) {
  int index = 0;
  while (greater(a.head_size, a.value_size) > kDecodeHeadSizes[index]) ++index;
  return {a.k.type, kDecodeHeadSizes[index]};
}

int tile_tokens(const Attention& a) { return greater(kDecodeRows / a.group(), 1); }

// One launch of the kernel, and of the merge if tiles may be cut.
class Pass {
 public:
  Pass(const Queue& queue, const Attention& a, Split::Mode mode, Range query_counts)
      : shape_(choose_shape(a)),
        params_{a,
                {},
                {},
                scaled_by_token(a, a.k_quantisation.scales),
                scaled_by_token(a, a.v_quantisation.scales)} {
    const int head_parts = ceil_div(a.group(), kDecodeRows);
    const int columns = a.k_heads * head_parts;
    const int resident = queue.multiprocessors * shape_.blocks_per_multiprocessor() * kDecodeWarps;
    const int fixed_parts = Split::fixed_parts(a.k_tokens);
    const int64_t slots =
        mode == Split::kFixed ? int64_t{a.batch} * fixed_parts : greater(resident / columns, 1);
    FA_REQUIRE(slots * columns <= kMostWorkers,
               "batch_invariant takes %d sequences of this shape at most; got %d",
               kMostWorkers / columns / fixed_parts, a.batch);
    params_.split = {
        mode,    query_counts,   static_cast<int>(slots),        a.group(),         head_parts,
        columns, tile_tokens(a), lesser(a.group(), kDecodeRows), shape_.step_keys()};
    params_.partials.per_worker =
        mode == Split::kEven ? 2 : mode == Split::kFixed && fixed_parts > 1;
    params_.partials.rows = lesser(a.group(), kDecodeRows) * lesser(tile_tokens(a), a.q_tokens);
  }

  uint64_t workspace_bytes() const {
    if (partial_rows() == 0) return 0;
    return partial_rows() * (params_.a.value_size + 1) * sizeof(float) + workers() * sizeof(Share);
  }

  void run(const Queue& queue, Workspace workspace) {
    require_workspace(workspace, workspace_bytes());
    Partials& partials = params_.partials;
    if (partial_rows() > 0) {
      partials.outputs = static_cast<float*>(workspace.data);
      partials.log2_sums = partials.outputs + partial_rows() * params_.a.value_size;
      partials.shares = reinterpret_cast<Share*>(partials.log2_sums + partial_rows());
    }
    launcher(shape_)(queue, params_);
    if (partial_rows() > 0) launch_merge(queue, params_);
  }

 private:
  uint64_t workers() const { return int64_t{params_.split.slots} * params_.split.columns; }
  uint64_t partial_rows() const {
    return workers() * params_.partials.per_worker * params_.partials.rows;
  }

  DecodeShape shape_;
  DecodeParams params_;
};

template <class Use>
void for_each_pass(const Queue& queue, const Attention& a, int most_queries, const Use& use) {
  const Range possible{a.cu_q ? 1 : a.q_tokens, lesser(a.q_tokens, most_queries) + 1};
  const auto pass = [&](Split::Mode mode, Range counts) {
    if (counts.size() > 0) use(Pass(queue, a, mode, counts));
  };
  if (a.batch_invariant) {
    pass(Split::kFixed, {possible.begin, lesser(possible.end, tile_tokens(a) + 1)});
    pass(Split::kWhole, {greater(possible.begin, tile_tokens(a) + 1), possible.end});
  } else {
    pass(Split::kEven, possible);
  }
}

const char* cache_obstacle(const Attention& a, const Rows& rows, const Quantisation& quantisation,
                           int channels) {
  if (channels * bytes_of(rows.type) % (16 * channels_per_element(rows.type)) != 0) {
    return "has rows that are not a multiple of 16 bytes";
  }
  if (scaled_by_token(a, quantisation.zeros)) return "has a zero point for each token";
  if (scaled_by_token(a, quantisation.scales) && quantisation.scales.channel_stride != 0) {
    return "has scales that vary by both token and channel";
  }
  // The kernel counts a row's offset in 32 bits, and in units of 16 bytes.
  const int64_t last = a.pages ? rows.offset(a.pages.count - 1, a.pages.size - 1, 0)
                               : rows.offset(a.batch - 1, a.k_tokens - 1, 0);
  if (last * bytes_of(rows.type) / 16 >= UINT32_MAX) return "spans 64 GiB or more";
  return alignment_obstacle(rows);
}

}  // namespace

Obstacle decode_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (a.k.type != a.v.type) return {"k and v", "differ in type"};
  if (const char* why = cache_obstacle(a, a.k, a.k_quantisation, a.head_size)) return {"k", why};
  if (const char* why = cache_obstacle(a, a.v, a.v_quantisation, a.value_size)) return {"v", why};
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  return {"out", alignment_obstacle(a.out)};
}

// Each tile reads the keys anew, so a few tiles are the limit.
int most_decoded_queries(const Attention& a) { return lesser(4 * tile_tokens(a), kDecodeRows); }

void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan) {
  uint64_t bytes = 0;
  for_each_pass(queue, a, most_queries,
                [&](Pass pass) { bytes = greater(bytes, pass.workspace_bytes()); });
  add_kernel(plan, bytes, "mma.sync decode, %s cache, heads %d", name_of(a.k.type),
             choose_shape(a).head_size);
}

void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace) {
  for_each_pass(queue, a, most_queries, [&](Pass pass) { pass.run(queue, workspace); });
}

}  // namespace flashattn::cuda
