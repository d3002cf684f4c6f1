#include "cuda/decode/decode.h"
#include "cuda/row_offsets.h"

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

// A tile's rows read the same key head, and keep the same blocks of it.
int tile_group(const Attention& a) {
  return a.kept ? lesser<int>(a.kept.heads, a.group()) : a.group();
}

int tile_tokens(const Attention& a) {
  int tokens = greater(kDecodeRows / tile_group(a), 1);
  while (a.kept && a.kept.queries % tokens != 0) --tokens;
  return tokens;
}

// How a shape's workers fill a multiprocessor.
struct Residency {
  int block_warps;
  int warps;
};

// Smaller blocks waste less of a small shared memory.
Residency choose_residency(const Queue& queue, DecodeShape shape) {
  const int most_warps = shape.blocks_per_multiprocessor() * kDecodeWarps;
  Residency best{};
  for (int each = kDecodeWarps; each > 0; each /= 2) {
    const int warps = each * blocks_that_fit(queue, each * shape.worker_bytes(), most_warps / each);
    if (warps > best.warps) best = {each, warps};
  }
  return best;
}

// One launch of the kernel, and of the merge if tiles may be cut.
class Pass {
 public:
  Pass(const Queue& queue, const Attention& a, Split::Mode mode, Range query_counts)
      : shape_(choose_shape(a)) {
    const Residency residency = choose_residency(queue, shape_);
    params_.a = a;
    params_.k_by_token = scaled_by_token(a, a.k_quantisation.scales);
    params_.v_by_token = scaled_by_token(a, a.v_quantisation.scales);
    params_.block_warps = residency.block_warps;
    const int group = tile_group(a);
    const int head_parts = ceil_div(group, kDecodeRows);
    const int columns = a.q_heads / group * head_parts;
    const int resident = queue.multiprocessors * residency.warps;
    const int fixed_parts = Split::fixed_parts(a.k_tokens);
    const int64_t slots =
        mode == Split::kFixed ? int64_t{a.batch} * fixed_parts : greater(resident / columns, 1);
    FA_REQUIRE(slots * columns <= kMostWorkers,
               "batch_invariant takes %d sequences of this shape at most; got %d",
               kMostWorkers / columns / fixed_parts, a.batch);
    params_.split = {mode,
                     query_counts,
                     static_cast<int>(slots),
                     group,
                     head_parts,
                     columns,
                     tile_tokens(a),
                     lesser(group, kDecodeRows),
                     shape_.step_keys()};
    params_.partials.per_worker =
        mode == Split::kEven ? 2 : mode == Split::kFixed && fixed_parts > 1;
    params_.partials.rows = lesser(group, kDecodeRows) * lesser(tile_tokens(a), a.q_tokens);
  }

  uint64_t workspace_bytes() const {
    if (partial_rows() == 0) return 0;
    const uint64_t floats = partial_rows() * (params_.a.value_size + 1) + maxima();
    return floats * sizeof(float) + workers() * sizeof(Share);
  }

  void run(const Queue& queue, Workspace workspace) {
    require_workspace(workspace, workspace_bytes());
    Partials& partials = params_.partials;
    if (partial_rows() > 0) {
      partials.outputs = static_cast<float*>(workspace.data);
      partials.log2_sums = partials.outputs + partial_rows() * params_.a.value_size;
      params_.partial_maxima = partials.log2_sums + partial_rows();
      partials.shares = reinterpret_cast<Share*>(params_.partial_maxima + maxima());
    }
    launcher(shape_)(queue, params_);
    if (partial_rows() > 0) launch_merge(queue, params_);
  }

 private:
  uint64_t workers() const { return int64_t{params_.split.slots} * params_.split.columns; }
  uint64_t partial_rows() const {
    return workers() * params_.partials.per_worker * params_.partials.rows;
  }
  uint64_t maxima() const { return params_.keeps_maxima() ? partial_rows() : 0; }

  DecodeShape shape_;
  DecodeParams params_{};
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

const char* rows_obstacle(const Attention& a, const Rows& rows, const Quantisation& quantisation,
                          int channels) {
  if (channels * bytes_of(rows.type) % (16 * channels_per_element(rows.type)) != 0) {
    return "has rows that are not a multiple of 16 bytes";
  }
  if (scaled_by_token(a, quantisation.zeros)) return "has a zero point for each token";
  if (scaled_by_token(a, quantisation.scales) && quantisation.scales.channel_stride != 0) {
    return "has scales that vary by both token and channel";
  }
  if (!row_offsets_fit(a, rows)) return "spans 64 GiB or more";
  return alignment_obstacle(rows);
}

}  // namespace

Obstacle cache_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (a.k.type != a.v.type) return {"k and v", "differ in type"};
  if (const char* why = rows_obstacle(a, a.k, a.k_quantisation, a.head_size)) return {"k", why};
  if (const char* why = rows_obstacle(a, a.v, a.v_quantisation, a.value_size)) return {"v", why};
  if (const char* why = alignment_obstacle(a.q)) return {"q", why};
  return {"out", alignment_obstacle(a.out)};
}

Obstacle decode_obstacle(const Attention& a) {
  return a.dropout ? Obstacle{"dropout", "is set"} : cache_obstacle(a);
}

// Each tile reads the keys anew, so a few tiles are the limit, unless each query has blocks of its
// own.
int most_decoded_queries(const Attention& a) {
  return a.kept && a.kept.queries == 1 ? kDecodeRows : lesser(4 * tile_tokens(a), kDecodeRows);
}

void plan_decode(const Queue& queue, const Attention& a, int most_queries, flashattn_plan& plan) {
  uint64_t bytes = 0;
  for_each_pass(queue, a, most_queries,
                [&](Pass pass) { bytes = greater(bytes, pass.workspace_bytes()); });
  const DecodeShape shape = choose_shape(a);
  const int shared_bytes = choose_residency(queue, shape).block_warps * shape.worker_bytes();
  add_kernel(plan, bytes, "mma.sync decode, %s cache, heads %d, %d KiB", name_of(a.k.type),
             shape.head_size, ceil_div(shared_bytes, 1024));
}

void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace) {
  for_each_pass(queue, a, most_queries, [&](Pass pass) { pass.run(queue, workspace); });
}

}  // namespace flashattn::cuda
