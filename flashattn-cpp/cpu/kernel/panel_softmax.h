// The softmax of a RowBlock. Each row takes a lane, so it may be short, or strided.
#pragma once

#include "cpu/kernel/operands.h"
#include "cpu/kernel/sheet.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

class PanelSoftmax {
 public:
  FA_INLINE PanelSoftmax(const RowSoftmax& s, const RowBlock& block, float* scratch)
      : s_(s),
        block_(block),
        at_(s.rows.offsets(block.first_row)),
        step_(s.rows.strides[s.rows.rank - 1]),
        panels_(ceil_div(block.rows, kPanelRows)),
        entries_(RowBlock::entries_of(s)),
        scores_(reinterpret_cast<Lanes*>(scratch)) {}

  // Rows of one tile are read once. Longer ones are read again when row_max and row_sum are known.
  FA_INLINE void run() {
    Softmax softmax[RowBlock::kMaxRows / kPanelRows];
    for (int i = 0; i < panels_; ++i) softmax[i].reset(__builtin_fabsf(s_.scale));
    const bool is_one_tile = s_.columns <= RowBlock::kTileColumns;
    for (first_ = 0; !is_one_tile && first_ < s_.columns; first_ += RowBlock::kTileColumns) {
      read_tile();
      for (int i = 0; i < panels_; ++i) weigh(i, softmax[i]);
    }
    for (first_ = 0; first_ < s_.columns; first_ += RowBlock::kTileColumns) {
      read_tile();
      for (int i = 0; i < panels_; ++i) {
        Softmax spare = softmax[i];
        weigh(i, is_one_tile ? softmax[i] : spare);
        for (int v = 0; v < kPanelVectors; ++v) softmax[i].normalise(panel(i), columns(), v);
        if (s_.causal) hide(i, 0);
      }
      write_tile();
    }
    for (int i = 0; s_.lse != nullptr && i < panels_; ++i) write_lse(i, softmax[i]);
  }

 private:
  FA_INLINE int columns() const {
    return static_cast<int>(lesser<int64_t>(RowBlock::kTileColumns, s_.columns - first_));
  }
  FA_INLINE int rows_of(int i) const { return lesser(kPanelRows, block_.rows - i * kPanelRows); }
  FA_INLINE Lanes* panel(int i) const { return scores_ + i * entries_; }
  FA_INLINE float* words(int i, int column) const {
    return reinterpret_cast<float*>(panel(i) + column);
  }

  // Replaces a panel's scores by weights.
  __attribute__((noinline)) void weigh(int i, Softmax& softmax) const {
    Lanes* const scores = panel(i);
    const int count = columns();
    for (int column = 0; s_.scale < 0 && column < count; ++column) {
      for (Floats& score : scores[column].vector) score = -score;
    }
    if (s_.causal) hide(i, -kInfinity);
    softmax.advance<Fp32Operands, kPanelVectors>(scores, count,
                                                 max_of<kPanelVectors>(scores, count));
  }

  FA_INLINE void write_lse(int i, const Softmax& softmax) {
    for (ptrdiff_t v = 0; v < kPanelVectors; ++v) store(staging_ + v * kLanes, softmax.lse(v));
    const int64_t step = step_.of[RowSoftmax::kLse];
    float* const first = s_.lse + at_.of[RowSoftmax::kLse] + i * step * kPanelRows;
    write_row({first, Type::kFp32, step, rows_of(i)}, staging_);
  }

  // Sets the columns that a panel's rows do not see.
  __attribute__((noinline)) void hide(int i, float value) const {
    const int count = columns();
    Integers seen[kPanelVectors] = {};
    for (int row = 0; row < rows_of(i); ++row) {
      const int64_t visible = s_.visible(block_.first_row + ptrdiff_t{i} * kPanelRows + row);
      seen[row / kLanes][row % kLanes] =
          static_cast<int>(clamped<int64_t>(visible - first_, 0, count));
    }
    Lanes* const scores = panel(i);
    for (int column = 0; column < count; ++column) {
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats& score = scores[column].vector[v];
        score = seen[v] > column ? score : broadcast(value);
      }
    }
  }

  // Visits the tile in a tensor. If neighbouring rows are contiguous, that is along(slice, lanes)
  // for each column of each panel, and otherwise across(sheet, lanes) for each few columns.
  template <class Along, class Across>
  FA_INLINE void visit(Columns tensor, RowSoftmax::Operand operand, const Along& along,
                       const Across& across) const {
    const Type type = s_.type;
    const int64_t step = step_.of[operand];
    const int count = columns();
    char* const origin = static_cast<char*>(tensor.data) +
                         (at_.of[operand] + first_ * tensor.stride) * bytes_of(type);
    const auto address = [&](int64_t i, int64_t column) FA_INLINE_LAMBDA {
      return origin + (i * kPanelRows * step + column * tensor.stride) * bytes_of(type);
    };
    if (step == 1) {
      for (int column = 0; column < count; ++column) {
        for (int i = 0; i < panels_; ++i) {
          along(Slice{address(i, column), type, 1, rows_of(i)}, words(i, column));
        }
      }
      return;
    }
    for (int i = 0; i < panels_; ++i) {
      for (int column = 0; column < count; column += kSheetSide) {
        const Slice row{address(i, column), type, tensor.stride,
                        lesser(kSheetSide, count - column)};
        across(Sheet{row, step, rows_of(i)}, words(i, column));
      }
    }
  }

  // Unused lanes get whatever the memory holds; their results are never stored.
  __attribute__((noinline)) void read_tile() {
    visit(
        s_.scores, RowSoftmax::kScores,
        [](Slice column, float* lanes) FA_INLINE_LAMBDA { read_row(column, lanes); },
        [&](const Sheet& sheet, float* lanes) FA_INLINE_LAMBDA {
          const int count = sheet.first_row.count;
          read_sheet(sheet, staging_);
          transpose_words(lanes, kPanelRows, staging_, count, sheet.rows, count);
        });
  }

  __attribute__((noinline)) void write_tile() {
    visit(
        s_.probs, RowSoftmax::kProbs,
        [](Slice column, const float* lanes) FA_INLINE_LAMBDA { write_row(column, lanes); },
        [&](const Sheet& sheet, const float* lanes) FA_INLINE_LAMBDA {
          const int count = sheet.first_row.count;
          transpose_words(staging_, count, lanes, kPanelRows, count, sheet.rows);
          write_sheet(sheet, staging_);
        });
  }

  const RowSoftmax& s_;
  const RowBlock& block_;
  RowAxes<RowSoftmax::kOperands>::Steps at_;
  RowAxes<RowSoftmax::kOperands>::Steps step_;  // from one row to the next
  int panels_;
  ptrdiff_t entries_;  // of each panel
  Lanes* scores_;
  int64_t first_ = 0;  // the tile's first column
  alignas(64) float staging_[kPanelRows * kSheetSide + kLanes];
};

inline void softmax_block(const RowSoftmax& s, const RowBlock& block, float* scratch) {
  PanelSoftmax(s, block, scratch).run();
}

}  // namespace flashattn::cpu::FA_TARGET
