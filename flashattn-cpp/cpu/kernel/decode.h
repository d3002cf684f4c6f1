// Decoding for one Bundle, over one split of its keys. See docs/kernels/cpu.md.
#pragma once

#include "cpu/kernel/drafts.h"
#include "cpu/kernel/dropout.h"
#include "cpu/kernel/quad.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/split_walk.h"

namespace flashattn::cpu::FA_TARGET {

// A quad's queries, partial result, and inputs to masking, ALiBi and dropout.
struct Quad {
  QuadChunk* queries;  // times the sign of the scale
  Partial* partial;
  // Visible keys and ALiBi for each lane of scores[0], counted from the split's first key.
  Integers begin;
  Integers end;
  Floats distance;
  Floats alibi;
  DropoutRng rng;
  int query[kQuadRows];
  int head[kQuadRows];
  Floats scores[kScoreVectors];  // of the tile; they become its weights

  void open(const Attention& a, const Bundle& bundle, const TreeMask& tree, int quad, Range keys,
            const CacheTile& tile) {
    const Sequence& sequence = bundle.sequence;
    const int64_t diagonal = diagonal_of(a, sequence.q_len, sequence.k_len);
    const ptrdiff_t chunks = ceil_div(a.head_size, kChunk);
    const float sign = a.scale < 0 ? -1 : 1;
    for (int row = 0; row < kQuadRows; ++row) {
      const RowPlace place(a, bundle, quad, row);
      query[row] = place.query;
      head[row] = place.head;
      const Range seen = tree.keys_of(sequence, place.query);
      const int64_t position = diagonal + tree.depth_of(place.query);
      for (int lane = row, key = keys.begin; lane < kLanes; lane += kQuadRows, ++key) {
        begin[lane] = seen.begin - key;
        end[lane] = lesser(seen.end, keys.end) - key;
        distance[lane] = static_cast<float>(position - key);
        alibi[lane] = a.alibi ? a.alibi[place.head] : 0;
        if (a.dropout) rng.assign(lane, a.dropout.nonce(bundle.batch, place.head), place.query);
      }
      float channels[kMaxHeadSize];
      store(channels + (chunks - 1) * kChunk, Chunk{});
      read_query(a, bundle.batch, sequence.q_start, place.query, place.head, channels);
      for (ptrdiff_t c = 0; c < chunks; ++c) {
        // A channel that two chunks hold counts in the first.
        const float* const from = channels + tile.first_channel(c);
        const auto repeated = static_cast<int>(c * kChunk - tile.first_channel(c));
        const Integers lane = lane_numbers(EachLane{});
        const Chunk chunk{
            {lane < repeated ? Floats{} : load<Floats>(from) * sign,
             lane + kLanes < repeated ? Floats{} : load<Floats>(from + kLanes) * sign}};
        queries[c].row[row] = to_order_of(tile.type(), chunk);
      }
    }
    *partial = {broadcast(-kInfinity), broadcast(-kInfinity), Floats{}};
    for (int c = 0; c < ceil_div(a.value_size, kChunk); ++c) partial->outputs()[c] = {};
  }

  // In these two, `first` is the tile's first key within the split.

  FA_INLINE void adjust(const ScoreRule& rule, int first, const Floats* leads) {
    for (int v = 0; v < kScoreVectors; ++v) {
      const Floats position = static_cast<float>(first + v * kVectorKeys) - leads[v];
      scores[v] = rule.apply(scores[v], alibi, distance - position);
    }
  }

  FA_INLINE void mask(int first) {
    for (int v = 0; v < kScoreVectors; ++v) {
      const int key = first + v * kVectorKeys;
      scores[v] = ((begin <= key) & (end > key)) ? scores[v] : broadcast(-kInfinity);
    }
  }

  // Masks the keys past the end of a short tile, and the rows whose bits are clear.
  FA_INLINE void keep(uint32_t rows, int keys) {
    const Integers lane = lane_numbers(EachLane{});
    Integers bit{};
    for (int i = 0; i < kLanes; ++i) bit[i] = 1 << i % kQuadRows;
    const Integers kept = (bit & static_cast<int32_t>(rows)) != 0;
    for (int v = 0; v < kScoreVectors; ++v) {
      const Integers exists = lane < keys * kQuadRows - v * kLanes;
      scores[v] = kept & exists ? scores[v] : broadcast(-kInfinity);
    }
  }

  // Masks the keys whose bits are clear in their row's word.
  __attribute__((noinline)) void show_only(const uint16_t* rows) {
    Integers bits{};
    for (int i = 0; i < kLanes; ++i) bits[i] = rows[i % kQuadRows] >> (i / kQuadRows);
    for (int v = 0; v < kScoreVectors; ++v, bits >>= kVectorKeys) {
      scores[v] = (bits & 1) != 0 ? scores[v] : broadcast(-kInfinity);
    }
  }

  // In these two, keys count from the sequence's first.

  __attribute__((noinline)) void add_terms(const Attention& a, int batch, Range keys) {
    float terms[kQuadRows][kDecodeKeys] = {};
    for (int row = 0; row < kQuadRows; ++row) {
      read_terms(a, batch, query[row], head[row], keys, terms[row]);
    }
    for (int v = 0; v < kScoreVectors; ++v) {
      Floats term{};
      FA_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        term[lane] = terms[lane % kQuadRows][v * kVectorKeys + lane / kQuadRows];
      }
      scores[v] = with_term(scores[v], term);
    }
  }

  __attribute__((noinline)) void drop(const Dropout& dropout, int first_key) {
    Words key{};
    for (int lane = 0; lane < kLanes; ++lane) key[lane] = first_key + lane / kQuadRows;
    for (int v = 0; v < kScoreVectors; ++v, key += kVectorKeys) {
      scores[v] = cast<Floats>(cast<Words>(scores[v]) & ~rng.drops(dropout, key));
    }
  }
};

inline void decode(const Attention& a, const Bundle& bundle, Range split,
                   const DecodeLayout& layout, float* scratch, float* partial) {
  float* const staging = scratch + layout.staging;
  CacheTile keys(CacheSide::keys(a), staging);
  CacheTile values(CacheSide::values(a), staging + ptrdiff_t{kDecodeKeys} * keys.chunks() * kChunk);
  if (a.values_from_keys) values.reuse_staging(keys);
  const Products products(keys.type(), values.type(), bundle.rows);
  const ScoreRule rule(a);
  const bool adjusted = adjusts_scores(a);
  const float scale_log2 = exponent_factor(softmax_scale(a));
  const TreeMask tree(a, bundle.batch, bundle.sequence);
  const Range unmasked = tree.keys_of_all(bundle.sequence, {0, bundle.sequence.q_len});

  Quad quads[kMaxBundleRows / kQuadRows];
  for (int i = 0; i < quads_of(bundle); ++i) {
    quads[i].queries = reinterpret_cast<QuadChunk*>(scratch + i * layout.query_floats);
    quads[i].partial = reinterpret_cast<Partial*>(partial + i * layout.quad_floats);
    quads[i].open(a, bundle, tree, i, split, keys);
  }
  if (split.size() == 0) return;
  const auto k_head_of = [&](int quad) {
    return bundle.k_heads.begin + quad / bundle.quads_per_head();
  };
  for (int i = 0; i < quads_of(bundle); ++i) {
    keys.scale_channels(bundle.batch, k_head_of(i), quads[i].queries);
  }

  // Calls body(quad, its scores of the pass) for each pass, and each quad that keeps the tile.
  const auto each_pass = [&](CacheTile& rows, const TileSlots& tile, uint64_t keepers,
                             const auto& body) FA_INLINE_LAMBDA {
    for (int first = 0; first < kDecodeKeys; first += kPassKeys) {
      Quad* quad = quads;
      uint64_t rest = keepers;
      for (int head = bundle.k_heads.begin; head < bundle.k_heads.end; ++head) {
        rows.select(tile, head, first);
        for (int i = 0; i < bundle.quads_per_head(); ++i, ++quad, rest >>= kQuadRows) {
          if (rest % (1U << kQuadRows) != 0) body(*quad, quad->scores + first / kVectorKeys);
        }
      }
    }
  };

  // Each product prefetches for the other. If K and V rows differ in length it could not keep pace,
  // and if they are the same rows it need not: it then prefetches its own next tile.
  const bool alike = a.head_size == a.value_size && !a.values_from_keys;
  Lookahead::Runs runs;
  const auto look_at = [&](const Rows& t, int channels, const TileSlots& tile) {
    return Lookahead(t, channels, tile, bundle.k_heads, runs);
  };

  SplitWalk walk(a, bundle, tree, split);
  Floats leads[kScoreVectors] = {};  // until the drafts, which come last
  SplitTile tiles[2] = {};
  walk.advance(a, bundle, tiles[0]);
  for (int turn = 0; tiles[turn].slots.count > 0; turn ^= 1) {
    walk.advance(a, bundle, tiles[turn ^ 1]);
    const auto& [tile, keepers, seen] = tiles[turn];
    const TileSlots& next = tiles[turn ^ 1].slots;
    const int key = tile.first_key;
    const bool masked = key < unmasked.begin || key + kDecodeKeys > lesser(unmasked.end, split.end);
    const bool has_drafts = tree.has_drafts_before(key + tile.count);
    if (has_drafts && a.alibi) measure_leads(tree, {key, key + tile.count}, leads);

    keys.advance(tile, next, bundle.k_heads);
    Lookahead while_scoring =
        alike ? look_at(a.v, a.value_size, tile) : look_at(a.k, a.head_size, next);
    each_pass(keys, tile, keepers, [&](const Quad& quad, Floats* scores) FA_INLINE_LAMBDA {
      products.score(keys, while_scoring, quad.queries, scores);
      keys.scale_keys(scores);
    });

    for (int i = 0; i < quads_of(bundle); ++i) {
      Quad& quad = quads[i];
      const auto its_keepers =
          static_cast<uint32_t>((keepers >> (i * kQuadRows)) % (1U << kQuadRows));
      if (its_keepers == 0) continue;
      if (adjusted) quad.adjust(rule, key - split.begin, leads);
      if (walk.mask().adds_terms()) quad.add_terms(a, bundle.batch, {key, key + tile.count});
      if (walk.mask() && !seen.by_all) quad.show_only(seen.rows + ptrdiff_t{i} * kQuadRows);
      if (masked) quad.mask(key - split.begin);
      if (has_drafts) hide_other_branches(tree, quad.query, key, quad.scores);
      if (a.kept || a.indices) quad.keep(its_keepers, tile.count);
      quad.partial->advance(quad.scores, scale_log2, values.chunks());
      if (a.dropout) quad.drop(a.dropout, key);
    }

    values.advance(tile, next, bundle.k_heads);
    Lookahead while_adding =
        alike ? look_at(a.k, a.head_size, next) : look_at(a.v, a.value_size, next);
    each_pass(values, tile, keepers, [&](const Quad& quad, Floats* weights) FA_INLINE_LAMBDA {
      values.scale_keys(weights);
      products.add(values, while_adding, reinterpret_cast<const float*>(weights),
                   quad.partial->outputs());
    });
  }
  for (int i = 0; i < quads_of(bundle); ++i) {
    values.scale_channels(bundle.batch, k_head_of(i), quads[i].partial->outputs());
  }
}

inline void merge(const Attention& a, const Bundle& bundle, const DecodeLayout& layout,
                  const float* partials, int count) {
  const float scale_log2 = exponent_factor(softmax_scale(a));
  const Type value_type = CacheSide::values(a).type_read();
  const ptrdiff_t last_chunk = CacheSide::values(a).last_chunk();
  const ptrdiff_t chunks = ceil_div(a.value_size, kChunk);
  for (int quad = 0; quad < quads_of(bundle); ++quad) {
    const auto part = [&](int i) -> const Partial& {
      return *reinterpret_cast<const Partial*>(partials + i * layout.partial_floats +
                                               quad * layout.quad_floats);
    };
    Floats row_max = part(0).row_max;
    Floats true_max = part(0).true_max;
    for (int i = 1; i < count; ++i) {
      row_max = maximum(row_max, part(i).row_max);
      true_max = maximum(true_max, part(i).true_max);
    }
    true_max = row_maxima(true_max);
    Floats lag[] = {(row_max - true_max) * scale_log2};
    powers_of_two(lag);
    Floats rescales[kMaxSplits];
    Floats sums{};
    for (int i = 0; i < count; ++i) {
      rescales[i] = part(i).rescale_to(row_max, scale_log2);
      sums = multiply_add(part(i).row_sum, rescales[i], sums);
    }

    for (int row = 0; row < kQuadRows; ++row) {
      const RowPlace place(a, bundle, quad, row);
      if (place.is_spare) break;
      float sum = 0;
      for (int lane = row; lane < kLanes; lane += kQuadRows) sum += sums[lane];
      float means[kMaxHeadSize];
      for (ptrdiff_t c = 0; c < chunks; ++c) {
        Chunk mean{};
        for (int i = 0; i < count && sum != 0; ++i) {
          const Floats weight = broadcast(rescales[i][row] / sum);
          const Chunk& output = part(i).outputs()[c].row[row];
          mean = {{multiply_add(output.vector[0], weight, mean.vector[0]),
                   multiply_add(output.vector[1], weight, mean.vector[1])}};
        }
        store_chunk(means + lesser(c * kChunk, last_chunk), from_order_of(value_type, mean));
      }
      const int token = bundle.sequence.q_start + place.query;
      const float scale = softmax_scale(a);
      const RowTotals totals{row_max[row] * scale + __builtin_logf(sum), true_max[row] * scale,
                             sum * lag[0][row]};
      finish_row(a, bundle.batch, token, place.head, sum == 0 ? RowTotals{} : totals, means);
      write_row(row_of(a.out, bundle.batch, token, place.head, a.value_size), means);
    }
  }
}

}  // namespace flashattn::cpu::FA_TARGET
