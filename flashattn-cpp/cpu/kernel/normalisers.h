// Finds the Normaliser of each row of a block: from lse, or, if that is_coarse, by recomputing
// row_max and row_sum.
#pragma once

#include "common/shards.h"
#include "cpu/kernel/rescoring.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

class Normalisers {
 public:
  // Which keys lse covers. If they are more than the call's, it is used as it is.
  enum class Keys { kOwn, kPerhapsMore, kMore };

  Normalisers(const Rescoring& rescoring, Keys keys) : scale_(softmax_scale(rescoring.a)) {
    for_each_row(rescoring, [&](const Row& row) FA_INLINE_LAMBDA {
      rows_[row.place] = from_lse(row.lse, row.sink);
      has_coarse_rows_ |= keys != Keys::kMore && is_coarse(rescoring.a.q.type, row.lse);
    });
    if (has_coarse_rows_) refine(rescoring, /*may_be_shard=*/keys == Keys::kPerhapsMore);
  }

  // If so, only scores from Fp32Operands are sure to agree with these.
  FA_INLINE bool has_coarse_rows() const { return has_coarse_rows_; }

  FA_INLINE const Normaliser& operator[](int place) const { return rows_[place]; }

  FA_INLINE KnownSoftmax softmax_of(const Panel& panel) const {
    KnownSoftmax softmax;
    softmax.reset(scale_);
    for (int row = 0; row < panel.rows; ++row) softmax.set(row, rows_[panel.place[row]]);
    return softmax;
  }

 private:
  struct Row {
    int place;
    int token;
    int head;
    float lse;
    float sink;
  };

  template <class Visit>
  static FA_INLINE void for_each_row(const Rescoring& rescoring, const Visit& visit) {
    const Attention& a = rescoring.a;
    const Block& block = rescoring.block;
    const int group = a.group();
    int token = block.sequence.q_start + static_cast<int>(block.first_row / group);
    int member = static_cast<int>(block.first_row % group);
    for (int place = 0; place < block.rows; ++place) {
      const int head = block.k_head * group + member;
      visit(Row{place, token, head, number_of(a.lse, block.batch, token, head),
                a.sinks ? a.sinks[head] : -kInfinity});
      if (++member < group) continue;
      member = 0;
      ++token;
    }
  }

  static FA_INLINE Normaliser from_lse(float lse, float sink) {
    if (lse == -kInfinity) return {0, -kInfinity, 0};
    if (sink == -kInfinity) return {0, -lse, 0};
    return {0, -lse, sink >= lse ? 1 : __builtin_expf(sink - lse)};
  }

  static float amax_of(const Slice& row) {
    alignas(64) float channels[kMaxHeadSize];
    read_row(row, channels);
    float amax = 0;
    for (int c = 0; c < row.count; ++c) amax = greater(amax, __builtin_fabsf(channels[c]));
    return amax;
  }

  // Of those that the wanted rows' panels see, since the others may hold anything.
  template <class Wanted>
  static float amax_of_keys(const Rescoring& rescoring, const Wanted& wanted) {
    const KeySource source(rescoring.a, rescoring.block);
    float amax = 0;
    rescoring.run(wanted, [&](const Panel& panel, Range keys) {
      const KeyBits seen = add_seen(rescoring.a, panel, keys, 0);
      for (int i = 0; i < keys.size(); ++i) {
        if ((seen >> i & 1) == 0) continue;
        amax = greater(amax, amax_of(source.key(source.slot(keys.begin + i))));
      }
    });
    return amax;
  }

  __attribute__((noinline)) void refine(const Rescoring& rescoring, bool may_be_shard) {
    const Attention& a = rescoring.a;
    const Block& block = rescoring.block;
    bool is_wanted[kMaxBlockRows];
    Softmax::State states[kMaxBlockRows];
    for_each_row(rescoring, [&](const Row& row) {
      is_wanted[row.place] = is_coarse(a.q.type, row.lse);
      states[row.place] = {-kInfinity, 0};
    });

    Lanes* const scores = rescoring.scores;
    const auto add_tile = [&](const Panel& panel, Range keys) {
      Softmax softmax;
      softmax.reset(scale_);
      for (int row = 0; row < panel.rows; ++row) softmax.restore(row, states[panel.place[row]]);
      softmax.advance<Fp32Operands, kPanelVectors>(scores, keys.size(),
                                                   max_of<kPanelVectors>(scores, keys.size()));
      for (int row = 0; row < panel.rows; ++row) states[panel.place[row]] = softmax.state(row);
    };
    const auto wanted = [&](int place) { return is_wanted[place]; };
    rescoring.run(wanted, add_tile);

    float key_amax = -1;  // until it is needed, which is seldom
    const auto is_shard = [&](const Row& row, const RowTotals& totals) {
      const auto falls_short = [&](float partial_sum) {
        return is_of_more_keys(a.q.type, row.lse, totals.row_max, __builtin_logf(totals.row_sum),
                               partial_sum);
      };
      if (!may_be_shard || !falls_short(0)) return false;
      if (key_amax < 0) key_amax = amax_of_keys(rescoring, wanted);
      const float query = amax_of(row_of(a.q, block.batch, row.token, row.head, a.head_size));
      return falls_short(partial_sum_of(query, key_amax, a.scale, a.head_size));
    };
    for_each_row(rescoring, [&](const Row& row) {
      const Softmax::State keys = states[row.place];
      if (!is_wanted[row.place] || keys.row_sum == 0) return;
      RowTotals totals = keys.totals(scale_);
      const SinkProbs probs = add_sink(row.sink, totals);
      if (is_shard(row, totals)) return;
      rows_[row.place] = {keys.row_max, __builtin_logf(probs.keys / keys.row_sum), probs.sink};
    });
  }

  Normaliser rows_[kMaxBlockRows];
  float scale_;
  bool has_coarse_rows_ = false;
};

}  // namespace flashattn::cpu::FA_TARGET
