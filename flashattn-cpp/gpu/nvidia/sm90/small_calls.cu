// Which calls Hopper gives to the kernels for short sequences, although they are no batch of those:
// the ones whose time in the main kernels is mostly launches, start-up and idle multiprocessors.
// The times are microseconds on an H200, as in short/cut.h.
#include <cmath>

#include "gpu/kernels/decode/decode.h"
#include "gpu/nvidia/short/backward.h"
#include "gpu/nvidia/short/short.h"
#include "gpu/nvidia/sm90/backward/backward.h"
#include "gpu/nvidia/sm90/forward/config.h"
#include "gpu/nvidia/sm90/kernels.h"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

// The estimates were not fitted beyond this, where tiles that tables hide count too.
constexpr double kLongestSmallCall = 40;
// Of q and k in a microsecond, which no multiprocessor reaches with mma.sync.
constexpr double kMostProducts = 1e6;
// Beyond so many bytes of a cache, the few thread blocks of a small call read it too slowly.
constexpr double kMostCacheBytes = 8 << 20;

double cache_bytes(const Attention& a) {
  return 2.0 * a.batch * a.k_heads * a.k_tokens * (a.head_size + a.value_size);
}

bool is_decoded(const Attention& a) { return !a.dropout && most_decoded_queries(a) == kMaxTokens; }

double decoding_microseconds(const Attention& a) {
  const double tiles = std::ceil(1.0 * a.q_tokens * a.group() / kDecodeRows);
  return 7.8 + (a.has_tables() ? 8.3 : 0) + 0.25e-6 * tiles * cache_bytes(a);
}

// In the forward kernel, or else in chunks.
double prompt_microseconds(const Queue& queue, const Attention& a) {
  const ForwardShape& shape = kForwardShapes[choose_forward_shape(a)];
  const int rows = shape.tile_rows();
  const double rounds =
      1.0 * a.batch * a.q_heads * ceil_div(a.q_tokens, rows) / queue.multiprocessors;
  const double of_tile = ceil_div(keys_of_piece(a, rows), shape.block_keys) + 1.5;
  const double share =
      a.window_right < kUnbounded ? 0.5 + 0.5 * lesser(1.0 * rows / a.q_tokens, 1.0) : 1;
  const double steps =
      lesser(greater(std::ceil(rounds) * share, 1.0) * of_tile, rounds * share * of_tile + 11);
  const double step =
      (a.is_featured() ? 1.6 : 1.1) * greater(shape.head_size * shape.block_keys / 16384.0, 1.0);
  return 5 + (a.has_tables() ? 11.7 : 0) + steps * step;
}

// Of a call with at most a tile of keys.
double backward_microseconds(const Queue& queue, const Backward& call) {
  const Attention& a = call.a;
  const double passes = greater(a.head_size, a.value_size) > 128 ? 2.3 : 1;
  const double jobs = 1.0 * a.batch * a.k_heads;
  const BackwardCut cut = choose_cut(queue, a);
  const auto [groups, slices] = divide_jobs(a, cut, call.deterministic);
  const int parts = groups * slices;
  const double steps =
      1.0 * ceil_div(ceil_div(a.q_tokens, cut.block_queries), slices) * (a.group() / groups);
  const double job = 2.5 + steps * (a.is_featured() ? 6 : 3.8);
  return 11.3 + (a.has_tables() ? 8.3 : 0) +
         passes * ((parts > 1 ? 6.2 : 0) + std::ceil(jobs * parts / queue.multiprocessors) * job);
}

bool may_be_small(const Attention& a) {
  if (a.cu_q || a.cu_k) return false;
  // The kernels for wide heads take none of these options.
  return !is_wide(a) || (!a.values_from_keys && (a.has_tables() || a.alibi || a.dropout));
}

// It spares a large call the search for a cut.
bool is_surely_large(const Queue& queue, const Attention& a) {
  if (is_decoded(a) && !a.has_tables()) return cache_bytes(a) > kMostCacheBytes;
  const double products =
      1.0 * a.batch * a.q_heads * a.q_tokens * keys_of_piece(a, 1) * short_head_size(a);
  return products > kLongestSmallCall * kMostProducts * queue.multiprocessors;
}

bool is_faster(const Queue& queue, const Attention& a) {
  if (!fits_grid(a) || (!is_wide(a) && is_surely_large(queue, a))) return false;
  const double own = fastest_cut(queue, with_heads_as_queries(a)).microseconds;
  if (is_wide(a)) return std::isfinite(own);
  if (own >= kLongestSmallCall) return false;
  // The longer a call, the less its launches count, and the more an estimate's error. The margin is
  // widest where the main kernel is a single launch too.
  if (is_decoded(a)) return 1.2 * own - 3 < decoding_microseconds(a);
  return (a.is_featured() ? 1.2 * own - 3 : 1.3 * own - 2) < prompt_microseconds(queue, a);
}

// In a ragged batch, the main kernel's tiles of 128 keys are full enough from this mean on.
bool is_faster(const Queue& queue, const Backward& call) {
  constexpr int kMostMeanTokens = 96;
  const Attention& a = call.a;
  if (!fits_grid(a)) return false;
  if (a.cu_q) {
    return short_head_size(a) <= 64 && greater(a.mean_queries(), a.mean_keys()) <= kMostMeanTokens;
  }
  return fastest_backward_cut(queue, a).microseconds < backward_microseconds(queue, call);
}

}  // namespace

AttentionKernel small_calls() {
  AttentionKernel kernel = short_sequences(may_be_small);
  kernel.pays = is_faster;
  return kernel;
}

BackwardKernel few_keys_backward() { return short_backward(is_faster); }

}  // namespace flashattn::gpu::nvidia::sm90
