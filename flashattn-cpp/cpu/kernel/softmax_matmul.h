// softmax(scores) * V: forward attention, but with scores that are read from memory.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/panel.h"
#include "cpu/kernel/row_softmax.h"

namespace flashattn::cpu::FA_TARGET {

class ScorePanel {
 public:
  // Makes this the panel that starts at the block's row `first`.
  FA_INLINE void open(const SoftmaxMatmul& m, const ScoreBlock& block, int first, Lanes* outputs) {
    rows_ = lesser(kPanelRows, block.rows - first);
    batch_ = block.batch;
    for (int row = 0; row < rows_; ++row) {
      const int64_t number = block.first_row + first + row;
      query_[row] = static_cast<int>(number / m.group());
      head_[row] = block.k_head * m.group() + static_cast<int>(number % m.group());
    }
    softmax_.reset(__builtin_fabsf(m.scale));
    outputs_ = outputs;
    for (int c = 0; c < round_up(m.value_size, kLanes); ++c) outputs[c] = {};
  }

  // How many keys its last row sees.
  FA_INLINE int keys(const SoftmaxMatmul& m) const { return m.visible(query_[rows_ - 1]); }

  // Adds some keys, whose values are `values` transposed.
  template <int kVectors>
  __attribute__((noinline)) void attend(const SoftmaxMatmul& m, Range keys, Matrix values,
                                        Prefetcher& prefetcher) {
    Lanes scores[kPanelEntries];
    const int count = keys.size();
    for (int v = 0; v < kVectors; ++v) gather(m, keys, v, scores, prefetcher);
    const Lanes rescale =
        softmax_.advance<Fp32Operands, kVectors>(scores, count, max_of<kVectors>(scores, count));
    Lanes* const outputs = outputs_;
    multiply<Fp32Operands, kVectors>(values, m.value_size, scores, count, prefetcher,
                                     [&](int channel, int v, Floats sum) FA_INLINE_LAMBDA {
                                       Floats& output = outputs[channel].vector[v];
                                       output = multiply_add(output, rescale.vector[v], sum);
                                     });
    prefetcher.finish();
  }

  FA_INLINE int rows() const { return rows_; }

  // The epilogue.
  void close(const SoftmaxMatmul& m, float* staging) const {
    const ptrdiff_t pitch = round_up(m.value_size, kLanes);
    for (int row = 0; row < rows_; ++row) {
      if (row % kLanes == 0) {
        softmax_.normalise(outputs_, m.value_size, row / kLanes);
        from_lanes(staging, pitch, outputs_, row / kLanes);
      }
      write_row(row_of(m.out, batch_, query_[row], head_[row], m.value_size),
                staging + row % kLanes * pitch);
      if (m.lse.data != nullptr) {
        number_of(m.lse, batch_, query_[row], head_[row]) = softmax_.totals(row).lse;
      }
    }
  }

 private:
  // Reads the scores of vector v's rows into the lanes, and prefetches the next tile's.
  FA_INLINE void gather(const SoftmaxMatmul& m, Range keys, int v, Lanes* scores,
                        Prefetcher& prefetcher) const {
    const int pitch = round_up(keys.size(), kLanes);
    alignas(64) float by_row[kLanes * kTileKeys];
    for (int lane = 0, row = v * kLanes; lane < kLanes; ++lane, ++row) {
      Slice seen{nullptr, Type::kFp32, 0, 0};
      const int visible = row < rows_ ? m.visible(query_[row]) : 0;
      const auto part = [&](int begin, int end) FA_INLINE_LAMBDA {
        return from_element(row_of(m.scores, batch_, query_[row], head_[row], lesser(end, visible)),
                            begin);
      };
      if (visible > keys.begin) seen = part(keys.begin, keys.end);
      if (visible > keys.end) prefetcher.add(part(keys.end, keys.end + kTileKeys));
      read_scores(seen, m.scale, pitch, by_row + ptrdiff_t{lane} * pitch);
    }
    to_lanes(scores, v, by_row, pitch);
  }

  Softmax softmax_;
  Lanes* outputs_;  // O^T, not yet normalised: an entry for each channel
  int rows_;
  int batch_;
  int query_[kPanelRows];
  int head_[kPanelRows];
};

inline void softmax_matmul(const SoftmaxMatmul& m, const ScoreBlock& block, float* scratch) {
  const ptrdiff_t pitch = pitch_of(m.value_size);
  float* const values = scratch;
  float* const outputs = scratch + kTileKeys * pitch;
  ScorePanel panels[ScoreBlock::kMaxRows / kPanelRows];
  const int count = ceil_div(block.rows, kPanelRows);
  for (int i = 0; i < count; ++i) {
    panels[i].open(m, block, i * kPanelRows, lanes_at(outputs + pitch * i * kPanelRows));
  }

  Prefetcher prefetcher;
  const int wanted = m.visible(static_cast<int>((block.first_row + block.rows - 1) / m.group()));
  for (int first = 0; first < wanted; first += kTileKeys) {
    const int end = lesser(first + kTileKeys, wanted);
    for (int key = first; key < end; ++key) {
      read_row(row_of(m.v, block.batch, key, block.k_head, m.value_size),
               values + (key - first) * pitch);
    }
    for (int i = 0; i < count; ++i) {
      ScorePanel& panel = panels[i];
      const Range keys{first, lesser(end, panel.keys(m))};
      if (keys.end <= first) continue;
      if (panel.rows() > kLanes) {
        panel.attend<kPanelVectors>(m, keys, {values, 1, pitch}, prefetcher);
      } else {
        panel.attend<1>(m, keys, {values, 1, pitch}, prefetcher);
      }
    }
  }
  for (int i = 0; i < count; ++i) panels[i].close(m, values);
}

}  // namespace flashattn::cpu::FA_TARGET
