// What turns the scores of a block's rows into the probabilities that forward gave them. That is
// lse, unless it is coarse: the row's maximum and sum are then worked out again.
#pragma once

#include "cpu/kernel/rescoring.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

class Normalisers {
 public:
  explicit Normalisers(const Rescoring& rescoring) : scale_(softmax_scale(rescoring.a)) {
    bool has_coarse_rows = false;
    for_each_row(rescoring, [&](int place, float lse, float sink) FA_INLINE_LAMBDA {
      rows_[place] = from_lse(lse, sink);
      has_coarse_rows |= is_coarse(rescoring.a.q.type, lse);
    });
    if (has_coarse_rows) refine(rescoring);
  }

  FA_INLINE const Normaliser& operator[](int place) const { return rows_[place]; }

  FA_INLINE KnownSoftmax softmax_of(const Panel& panel) const {
    KnownSoftmax softmax;
    softmax.reset(scale_);
    for (int row = 0; row < panel.rows; ++row) softmax.set(row, rows_[panel.place[row]]);
    return softmax;
  }

 private:
  // Calls visit(place, lse, sink).
  template <class Visit>
  static FA_INLINE void for_each_row(const Rescoring& rescoring, const Visit& visit) {
    const Attention& a = rescoring.a;
    const Block& block = rescoring.block;
    const int group = a.group();
    int token = block.sequence.q_start + static_cast<int>(block.first_row / group);
    int member = static_cast<int>(block.first_row % group);
    for (int place = 0; place < block.rows; ++place) {
      const int head = block.k_head * group + member;
      visit(place, number_of(a.lse, block.batch, token, head),
            a.sinks ? a.sinks[head] : -kInfinity);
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

  // An lse that was merged over shards of the keys exceeds what one shard's totals account for,
  // and then has to serve.
  static FA_INLINE bool accounts_for(const RowTotals& totals, Type type, float lse) {
    const float rounding = __builtin_fabsf(lse) * (type == Type::kFp32 ? 0x1p-20F : 0x1p-18F);
    return lse - totals.max - __builtin_logf(totals.sum) <= rounding;
  }

  __attribute__((noinline)) void refine(const Rescoring& rescoring) {
    const Type type = rescoring.a.q.type;
    bool is_wanted[kMaxBlockRows];
    Softmax::State states[kMaxBlockRows];
    for_each_row(rescoring, [&](int place, float lse, float /*sink*/) {
      is_wanted[place] = is_coarse(type, lse);
      states[place] = {-kInfinity, 0};
    });

    Lanes* const scores = rescoring.scores;
    const auto add_tile = [&](const Panel& panel, Range keys) {
      Softmax softmax;
      softmax.reset(scale_);
      for (int row = 0; row < panel.rows; ++row) softmax.restore(row, states[panel.place[row]]);
      softmax.advance<Fp32Operands, kPanelVectors>(scores, keys.size(),
                                                   largest_of<kPanelVectors>(scores, keys.size()));
      for (int row = 0; row < panel.rows; ++row) states[panel.place[row]] = softmax.state(row);
    };
    rescoring.run([&](int place) { return is_wanted[place]; }, add_tile);

    for_each_row(rescoring, [&](int place, float lse, float sink) {
      if (!is_wanted[place]) return;
      const Softmax::State keys = states[place];
      RowTotals totals = keys.totals(scale_);
      const Shares shares = add_sink(sink, totals);
      if (keys.sum == 0 || !accounts_for(totals, type, lse)) return;
      rows_[place] = {keys.max, __builtin_logf(shares.keys / keys.sum), shares.sink};
    });
  }

  Normaliser rows_[kMaxBlockRows];
  float scale_;
};

}  // namespace flashattn::cpu::FA_TARGET
