// The query rows that share the lanes, and their way in from q and out to `out` and `lse`.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/mask.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Lanes* lanes_at(float* words) { return reinterpret_cast<Lanes*>(words); }
FA_INLINE float* words_of(Floats& vector) { return reinterpret_cast<float*>(&vector); }

struct Panel {
  Softmax softmax;
  Mask mask;
  Lanes* queries;  // Q^T times the sign of the scale: an entry for each word of channels
  Lanes* outputs;  // O^T, not yet normalised: an entry for each channel
  int rows;
  // Where each row lies in q, out and lse.
  int batch;
  int token[kPanelRows];
  int head[kPanelRows];
  int64_t first_position;  // that token 0 would have

  // Makes this the panel that starts at the block's row `first`.
  FA_INLINE void assign(const Attention& a, const Block& block, int first,
                        const ScratchLayout& layout, float* scratch) {
    queries = lanes_at(scratch + layout.queries) + first / kPanelRows * layout.head_size;
    outputs = lanes_at(scratch + layout.outputs) + first / kPanelRows * layout.value_size;
    rows = lesser(kPanelRows, block.rows - first);
    batch = block.batch;
    const int group = a.group();
    int query = static_cast<int>((block.first_row + first) / group);
    int member = static_cast<int>((block.first_row + first) % group);
    for (int row = 0; row < rows; ++row) {
      token[row] = block.sequence.q_start + query;
      head[row] = block.k_head * group + member;
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
    first_position =
        diagonal_of(a, block.sequence.q_len, block.sequence.k_len) - block.sequence.q_start;
    softmax.reset(softmax_scale(a));
    mask.reset(block.sequence, token, rows);
  }

  FA_INLINE Strip row_in(const Rows& tensor, int row, int channels) const {
    return row_of(tensor, batch, token[row], head[row], channels);
  }

  void prefetch(Rows tensor, int channels, Prefetcher& prefetcher) const {
    for (int row = 0; row < rows; ++row) prefetcher.add(row_in(tensor, row, channels));
  }

  // Reads the queries and clears the outputs. Spare lanes get whatever `staging` holds, and what is
  // computed from them is never stored.
  template <class Operands>
  void open(const Attention& a, float* staging) {
    const Rows q = a.q;
    const int head_size = a.head_size;
    const ptrdiff_t words = round_up(ceil_div(head_size, Operands::kPerWord), kLanes);
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        Operands::pack_channels(row_in(q, row, head_size), staging + (row - first) * words);
      }
      for (ptrdiff_t c = 0; c < words; c += kLanes) {
        transpose(words_of(queries[c].vector[v]), kPanelRows, staging + c, words);
      }
      if (a.scale < 0) {
        for (ptrdiff_t c = 0; c < words; ++c) {
          Floats& query = queries[c].vector[v];
          query = cast<Floats>(cast<Words>(query) ^ Operands::kSignBits);
        }
      }
      for (int c = 0; c < a.value_size; ++c) outputs[c].vector[v] = Floats{};
    }
  }

  // Applies softcap and ALiBi to the first `vectors` vectors of the keys' scores.
  __attribute__((noinline)) void adjust(const Attention& a, Range keys, int vectors,
                                        Lanes* scores) const {
    const ScoreRule rule(a);
    for (int v = 0; v < vectors; ++v) {
      Floats slope{};
      Floats distance{};
      for (int lane = 0, row = v * kLanes; a.alibi && lane < kLanes && row < rows; ++lane, ++row) {
        slope[lane] = a.alibi[head[row]];
        distance[lane] = static_cast<float>(first_position + token[row] - keys.begin);
      }
      for (int i = 0; i < keys.size(); ++i) {
        Floats& score = scores[i].vector[v];
        score = rule.apply(score, slope, distance - static_cast<float>(i));
      }
    }
  }

  // Writes the results.
  void close(const Attention& a, float* staging) const {
    const Rows out = a.out;
    const int value_size = a.value_size;
    const ptrdiff_t pitch = round_up(value_size, kLanes);
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      softmax.normalise(outputs, value_size, v);
      for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
        transpose(staging + c, pitch, words_of(outputs[c].vector[v]), kPanelRows);
      }
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        float* const means = staging + (row - first) * pitch;
        if (a.sinks || a.lse.data != nullptr) {
          conclude_row(a, batch, token[row], head[row], softmax.log_sum_exp(row), means);
        }
        write_row(row_in(out, row, value_size), means);
      }
    }
  }
};

}  // namespace flashattn::cpu::FA_TARGET
