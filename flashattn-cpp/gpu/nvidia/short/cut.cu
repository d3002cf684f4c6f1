#include <cmath>

#include "gpu/device/residency.h"
#include "gpu/nvidia/fragment.cuh"
#include "gpu/nvidia/short/backward.h"
#include "gpu/nvidia/short/short.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kDensePiece = 128;
constexpr int kRaggedHeldKeys = 128;
constexpr int kMostHeldKeys = 512;
constexpr int kMostParts = 8;

double blocks_of(const Attention& a, const ShortCut& cut) {
  return 1.0 * a.batch * a.q_heads * cut.pieces * cut.parts;
}

double blocks_of(const Attention& a, const ShortBackwardCut& cut) {
  return 1.0 * a.batch * a.k_heads * ceil_div(short_head_size(a), kMostShortColumns) * cut.parts;
}

// The thread blocks that the busiest multiprocessor gets. A cluster lies within one group of
// multiprocessors, so large ones leave a tenth of them unused.
double blocks_of_each(const Queue& queue, double blocks, int parts) {
  return std::ceil(blocks / (queue.multiprocessors * (parts > 2 ? 0.9 : 1)));
}

// A block's latency counts once for each wave, and its work once for each block.
double microseconds_of(const Queue& queue, const Attention& a, const ShortCut& cut) {
  const int size = short_head_size(a);
  const double width = size / 64.0;
  const double step = width + (a.is_featured() ? 1 : 0);
  const double blocks = blocks_of(a, cut);
  double each = blocks_of_each(queue, blocks, cut.parts);
  const int resident = blocks_that_fit(queue, short_shared_bytes(size, cut.held_keys),
                                       short_blocks(size, a.is_featured()));
  const double waves = std::ceil(each / resident);
  if (cut.parts > 2) each = lesser(each + 0.5, 1 + 1.45 * blocks / queue.multiprocessors);

  const int key_blocks =
      ceil_div(ceil_div(keys_of_piece(a, cut.piece_queries), kShortTile), cut.parts);
  const int holds = ceil_div(key_blocks * kShortTile, cut.held_keys);
  const int tiles = ceil_div(lesser(a.q_tokens, cut.piece_queries), kShortTile);
  const double slabs = 1.0 * ceil_div(a.q_tokens, kWarpRows) / int{cut.pieces};
  const bool slopes = a.window_right < kUnbounded && a.q_tokens > kDensePiece && each > 1;
  const double share = slopes ? 0.6 : 1;
  const int steps = tiles * ceil_div(key_blocks, lesser(cut.teams, cut.held_keys / kShortTile));

  // A single wave ends with its longest block.
  const double latency = 1.9 + (waves > 1 ? share : 1) * (0.89 * holds + 0.59 * step * steps);
  const double merge =
      (cut.teams > 1 || cut.parts > 1 ? 0.4 : 0) + (cut.parts > 1 ? 0.31 * width : 0);
  const double work =
      0.08 * width + share * key_blocks * (0.12 * width + 0.052 * step * slabs) + merge;
  // Without room beside its predecessor, it cannot start up early.
  const double start =
      0.6 + (cut.parts > 1 ? 0.95 : 0) + (waves == 1 && resident < 2 * each ? 0.6 : 0);
  return start + waves * latency + each * work;
}

double microseconds_of(const Queue& queue, const Attention& a, const ShortBackwardCut& cut) {
  const int size = short_head_size(a);
  const double width = lesser(size, 192) / 64.0;
  const double step = width + (a.is_featured() ? 1.5 : 1);
  const double each = blocks_of_each(queue, blocks_of(a, cut), cut.parts);
  const double waves =
      std::ceil(each / blocks_that_fit(queue, cut.warps * short_warp_bytes(size),
                                       short_backward_blocks(size) * kMostShortWarps / cut.warps));
  const double slabs =
      std::ceil(1.0 * ceil_div(a.q_tokens, kWarpRows) * a.group() / int{cut.parts});

  const double latency = 0.84 * width * std::ceil(slabs / cut.warps) + 0.19 * step * slabs;
  const double work = 0.049 * step * slabs * ceil_div(a.k_tokens, kWarpRows) +
                      width * (0.15 * cut.warps + (cut.parts > 1 ? 0.47 : 0));
  return 4.9 + waves * latency + each * work;
}

template <class Cut>
void consider(const Queue& queue, const Attention& a, const Cut& cut, Timed<Cut>& best) {
  const double microseconds = microseconds_of(queue, a, cut);
  if (microseconds < best.microseconds) best = {cut, microseconds};
}

// Blocks that start while their predecessor ends crowd the multiprocessors that are free first. In
// a longer call that costs more than the early start saves, so they ask for memory that only their
// share can have.
int spreading_bytes(const Queue& queue, double blocks, int parts, double microseconds) {
  constexpr double kLongestCrowded = 12;
  if (microseconds <= kLongestCrowded) return 0;
  const double each = blocks_of_each(queue, blocks, parts);
  return static_cast<int>(queue.multiprocessor_shared_bytes / (each + 1));
}

}  // namespace

ShortCut plain_cut(const Attention& a) {
  const int most = a.cu_k ? kRaggedHeldKeys : short_head_size(a) <= 64 ? 256 : 128;
  const int held = round_up(lesser(a.k_tokens, most), kShortTile);
  if (a.cu_q) return {1, kRaggedPiece, 1, 1, held};
  return {ceil_div(a.q_tokens, kDensePiece), kDensePiece, 1, 1, held};
}

Timed<ShortCut> fastest_cut(const Queue& queue, const Attention& a) {
  const int size = short_head_size(a);
  Timed<ShortCut> best{{}, HUGE_VAL};
  if (holds_queries(size) && a.q_tokens > kShortTile && a.k_tokens <= plain_cut(a).held_keys)
    consider(queue, a, plain_cut(a), best);
  for (int teams = 1; teams * kWarpRows <= kShortTile; teams *= 2) {
    const int piece = kShortTile / teams;
    const int key_blocks = ceil_div(keys_of_piece(a, piece), kShortTile);
    const int least_blocks = lesser(teams, 2);  // of a part, for its teams to pay
    for (int parts = 1; parts <= kMostParts && parts * least_blocks < 2 * key_blocks; parts *= 2) {
      const int keys = ceil_div(key_blocks, parts) * kShortTile;
      for (int most = least_blocks * kShortTile; most <= kMostHeldKeys && most / 2 < keys;
           most *= 2) {
        const int held = lesser(most, keys);
        if (short_shared_bytes(size, held) > most_short_bytes(queue)) break;
        consider(queue, a, {ceil_div(a.q_tokens, piece), piece, teams, parts, held}, best);
      }
    }
  }
  best.cut.least_bytes =
      spreading_bytes(queue, blocks_of(a, best.cut), best.cut.parts, best.microseconds);
  return best;
}

Timed<ShortBackwardCut> fastest_backward_cut(const Queue& queue, const Attention& a) {
  Timed<ShortBackwardCut> best{{}, HUGE_VAL};
  for (int most = 2; most <= kMostShortWarps; most *= 2) {
    const int warps = lesser(most, most_short_bytes(queue) / short_warp_bytes(short_head_size(a)));
    if (warps < 2 || warps * kWarpRows < a.k_tokens) continue;
    for (int parts = 1; parts <= kMostParts; parts *= 2) consider(queue, a, {warps, parts}, best);
  }
  best.cut.least_bytes =
      spreading_bytes(queue, blocks_of(a, best.cut), best.cut.parts, best.microseconds);
  return best;
}

Attention with_heads_as_queries(Attention a) {
  const bool depends_on_place = a.window_left < kUnbounded || a.chunk != 0 || a.has_diagonal ||
                                a.alibi || a.sinks || a.dropout;
  if (a.q_tokens > 1 || a.has_query_lengths() || depends_on_place) return a;
  const int group = a.group();
  for (Rows* t :
       {&a.q, &a.out, &a.lse, &a.row_max, &a.row_sum, &a.bias, &a.mask, &a.ranges.begins}) {
    t->token_stride = t->head_stride;
    t->head_stride *= group;
  }
  a.q_tokens = group;
  a.q_heads = a.k_heads;
  if (a.most_queries > 0) a.most_queries = kMaxTokens;
  a.window_right = kUnbounded;
  return a;
}

}  // namespace flashattn::gpu::nvidia
