// Summaries of blocks of keys, and each query row's best blocks.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/panel.h"

namespace flashattn::cpu::FA_TARGET {

// The block is whole, and its pages exist.
inline void summarize(const Summarize& s, int batch, const Sequence& sequence, int block,
                      int head) {
  constexpr int kRun = 64;  // keys in a partial sum, for accuracy in large blocks
  constexpr int kKeysAhead = 8;
  const Attention& a = s.a;
  const int keys = s.summaries.block_keys;
  const int channels = a.head_size;
  const bool weighted = s.weights.data != nullptr;
  const auto slot_of = [&](int i) {
    return a.pages.slot(batch, sequence.k_start + block * keys + i);
  };

  float key[kMaxHeadSize] = {};
  float weights[kMaxHeadSize] = {};
  float total[kMaxHeadSize] = {};
  Prefetcher prefetcher;
  for (int first = 0; first < keys; first += kRun) {
    float sum[kMaxHeadSize] = {};
    for (int i = first; i < first + kRun; ++i) {
      const Slot ahead = slot_of(lesser(i + kKeysAhead, keys - 1));
      prefetcher.add(
          row_of(a.k, ahead.page, ahead.token, head, channels / channels_per_element(a.k.type)));
      prefetcher.finish();
      read_cached(a.k, a.k_quantisation, slot_of(i), head, channels, key);
      if (weighted) read_row(row_of(s.weights, 0, i, head, channels), weights);
      for (int c = 0; c < channels; c += kLanes) {
        const Floats weight = weighted ? load<Floats>(weights + c) : broadcast(1);
        store(sum + c, multiply_add(load<Floats>(key + c), weight, load<Floats>(sum + c)));
      }
    }
    for (int c = 0; c < channels; ++c) total[c] += sum[c];
  }
  for (int c = 0; c < channels && !weighted; ++c) total[c] /= static_cast<float>(keys);
  write_row({s.summaries.of(a, batch, sequence, block, head), Type::kFp32,
             s.summaries.rows.channel_stride, channels},
            total);
}

// Keeps the best blocks so far of each of its rows, from the best to the worst.
struct RankingPanel : Panel {
  Integers own[kPanelVectors];  // each row's own block; those before it compete
  Lanes worst;                  // the score to beat
  Ranked* rankings;

  void open(const Select& s, const Sequence& sequence, Ranked* room, float* staging) {
    read_queries<Fp32Operands>(s.a, staging);
    rankings = room;
    worst = {};
    for (Integers& vector : own) vector = Integers{};
    for (int row = 0; row < rows; ++row) {
      own[row / kLanes][row % kLanes] = own_block(s.a, sequence, query_of(row));
    }
    for (int i = 0; i < rows * s.best_blocks; ++i) rankings[i] = {-kInfinity, -1};
  }

  FA_INLINE int rivals() const { return own[(rows - 1) / kLanes][(rows - 1) % kLanes]; }

  // Blocks come in ascending order, and the first `best` enter whatever they score.
  FA_INLINE void offer(int block, int v, Floats scores, int best) {
    const Integers earlier = own[v] > block;
    const Integers enters = block < best ? earlier : earlier & (scores > worst.vector[v]);
    if (any(enters)) admit(block, v, maximum(scores, broadcast(-kInfinity)), enters, best);
  }

 private:
  __attribute__((noinline)) void admit(int block, int v, Floats scores, Integers enters, int best) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (enters[lane] == 0) continue;
      Ranked* const ranking = rankings + ptrdiff_t{v * kLanes + lane} * best;
      int rank = lesser(block, best - 1);
      for (; rank > 0 && ranking[rank - 1].score < scores[lane]; --rank) {
        ranking[rank] = ranking[rank - 1];
      }
      ranking[rank] = {scores[lane], block};
      worst.vector[v][lane] = ranking[best - 1].score;
    }
  }
};

// Scores some blocks, whose summaries are the rows of `summaries`, for the first kVectors vectors.
template <int kVectors>
__attribute__((noinline)) void rank_tile(const Select& s, Matrix summaries, Range blocks,
                                         RankingPanel& panel, Lanes* scores,
                                         Prefetcher& prefetcher) {
  multiply<Fp32Operands, kVectors>(
      summaries, blocks.size(), panel.queries, s.a.head_size, prefetcher,
      [&](int i, int v, Floats score) FA_INLINE_LAMBDA { scores[i].vector[v] = score; });
  for (int i = 0; i < blocks.size(); ++i) {
    for (int v = 0; v < kVectors; ++v) {
      panel.offer(blocks.begin + i, v, scores[i].vector[v], s.best_blocks);
    }
  }
}

// The forward kernel's first product, with summaries in place of keys.
inline void rank_blocks(const Select& s, const Block& block, const SelectLayout& layout,
                        float* scratch, Ranked* rankings) {
  const Attention& a = s.a;
  RankingPanel panels[kMaxBlockRows / kPanelRows];
  const int count = ceil_div(block.rows, kPanelRows);
  for (int i = 0, first = 0; i < count; ++i, first += kPanelRows) {
    panels[i].assign(a, block, first,
                     lanes_at(scratch + layout.queries + first * layout.head_size));
    panels[i].open(s, block.sequence, rankings + ptrdiff_t{first} * s.best_blocks,
                   scratch + layout.staging);
  }
  const auto summary_of = [&](int i) {
    return Slice{s.summaries.of(a, block.batch, block.sequence, i, block.k_head), Type::kFp32,
                 s.summaries.rows.channel_stride, a.head_size};
  };

  float* const tile = scratch + layout.keys;
  const Matrix summaries{tile, layout.key_pitch, 1};
  Lanes* const scores = lanes_at(scratch + layout.scores);
  const int rivals = panels[count - 1].rivals();
  Prefetcher prefetcher;
  for (int first = 0; first < rivals; first += kTileKeys) {
    const int end = lesser(first + kTileKeys, rivals);
    for (int i = first; i < end; ++i) {
      read_row(summary_of(i), tile + (i - first) * summaries.row_stride);
      if (i + kTileKeys < rivals) prefetcher.add(summary_of(i + kTileKeys));
    }
    for (int i = 0; i < count; ++i) {
      const Range blocks{first, lesser(end, panels[i].rivals())};
      const auto rank = panels[i].rows > kLanes ? rank_tile<kPanelVectors> : rank_tile<1>;
      rank(s, summaries, blocks, panels[i], scores, prefetcher);
    }
    prefetcher.finish();
  }
}

}  // namespace flashattn::cpu::FA_TARGET
