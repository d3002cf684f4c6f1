#include "cuda/decode/decode.h"
#include "cuda/row_offsets.h"

namespace flashattn::cuda {
namespace {

template <Type kCache>
DecodeLauncher launcher_of_size(int head_size) {
  if (head_size == 64) return launch_decode<DecodeConfig<kCache, 64>>;
  if (head_size == 128) return launch_decode<DecodeConfig<kCache, 128>>;
  return launch_decode<DecodeConfig<kCache, 256>>;
}

DecodeLauncher launcher(DecodeShape shape) {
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

Workers choose_workers(const Queue& queue, const Attention& a) {
  const DecodeShape shape = choose_shape(a);
  const Residency residency = choose_residency(queue, shape);
  return {tile_group(a),
          kDecodeRows,
          tile_tokens(a),
          1,
          shape.step_keys(),
          0,
          queue.multiprocessors * residency.warps,
          residency.block_warps};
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
  const Workers workers = choose_workers(queue, a);
  const uint64_t bytes = split_workspace(a, workers, most_queries);
  const DecodeShape shape = choose_shape(a);
  const int shared_bytes = workers.block_warps * shape.worker_bytes();
  add_kernel(plan, bytes, "mma.sync decode, %s cache, heads %d, %d KiB", name_of(a.k.type),
             shape.head_size, ceil_div(shared_bytes, 1024));
}

void run_decode(const Queue& queue, const Attention& a, int most_queries, Workspace workspace) {
  run_split(queue, a, choose_workers(queue, a), most_queries, launcher(choose_shape(a)), workspace);
}

}  // namespace flashattn::cuda
