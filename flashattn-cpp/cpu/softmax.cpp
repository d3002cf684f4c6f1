// Softmax and its extension. A row of up to kPiece columns is read once. A longer one is cut, by
// its length alone, into spans: threads first find their statistics, then write them. Short
// rows, and strided ones that lie side by side, go in RowBlocks instead.

#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/processor.h"
#include "cpu/softmax_state.h"

namespace flashattn::cpu {
namespace {

constexpr int64_t kPiece = 16384;   // columns that a thread holds as fp32
constexpr int64_t kMaxSpans = 256;  // of the rows that are under way together

int64_t length_of(const RowSoftmax& s) { return s.old_columns + s.columns; }

int64_t spans_of(const RowSoftmax& s) {
  return clamped<int64_t>(ceil_div(length_of(s), kPiece), 1, kMaxSpans);
}

// In multiply-adds; a row's own arithmetic costs about as much as 64 columns.
double span_work(const RowSoftmax& s) {
  const int64_t columns = length_of(s) / spans_of(s) + 64;
  return 32 * static_cast<double>(columns);
}

int64_t scratch_of(const RowSoftmax& s) {
  return round_up<int64_t>(lesser(length_of(s), kPiece), kPieceStep);
}

// One span of a row, in each tensor.
class Span {
 public:
  Span(const RowSoftmax& s, const Kernels& simd, int64_t row, int64_t span, int64_t spans)
      : s_(s), simd_(simd), at_(s.rows.offsets(row)) {
    const auto cut = [&](int64_t columns) {
      if (spans == 1) return Interval{0, columns};
      const auto width = round_up<int64_t>(ceil_div(columns, spans), kPieceStep);
      return Interval{lesser(span * width, columns), lesser((span + 1) * width, columns)};
    };
    const Interval fresh = cut(s.columns);
    const int64_t edge = clamped(s.visible(row), fresh.begin, fresh.end);
    old_ = cut(s.old_columns);
    seen_ = {fresh.begin, edge};
    hidden_ = {s.old_columns + edge, s.old_columns + fresh.end};
  }

  SoftmaxState old_state() const {
    if (s_.old_lse == nullptr) return {};
    return SoftmaxState::of_lse(s_.old_lse[at_.of[RowSoftmax::kOldLse]]);
  }

  // Leaves the weights of its last piece in `scratch`.
  SoftmaxState measure(float* scratch) const {
    SoftmaxState state;
    seen_.for_each_piece([&](int64_t at, int64_t count) { state.add(weigh(at, count, scratch)); });
    return state;
  }

  // Completes a row that is a single piece.
  void run_alone(float* scratch) const {
    const SoftmaxState old = old_state();
    const SoftmaxState fresh = measure(scratch);
    SoftmaxState whole = old;
    whole.add(fresh);
    simd_.write_scaled(probs(s_.old_columns, seen_.end), scratch, whole.factor_for(fresh));
    write_rest(old, whole, scratch);
    write_lse(whole);
  }

  void write(SoftmaxState old, SoftmaxState whole, float* scratch) const {
    seen_.for_each_piece([&](int64_t at, int64_t count) {
      const float factor = whole.factor_for(weigh(at, count, scratch));
      simd_.write_scaled(probs(s_.old_columns + at, count), scratch, factor);
    });
    write_rest(old, whole, scratch);
  }

  void write_lse(SoftmaxState whole) const {
    if (s_.lse != nullptr) s_.lse[at_.of[RowSoftmax::kLse]] = whole.lse();
  }

 private:
  struct Interval {
    int64_t begin;
    int64_t end;

    template <class Body>
    void for_each_piece(const Body& body) const {
      for (int64_t at = begin; at < end; at += kPiece) body(at, lesser(kPiece, end - at));
    }
  };

  Slice probs(int64_t column, int64_t count) const {
    return slice_of(s_.probs, s_.type, at_.of[RowSoftmax::kProbs], column, count);
  }

  SoftmaxState weigh(int64_t column, int64_t count, float* weights) const {
    const PieceTotals totals =
        simd_.weigh_piece(slice_of(s_.scores, s_.type, at_.of[RowSoftmax::kScores], column, count),
                          s_.scale, weights);
    return {totals.row_max * std::abs(double{s_.scale}), totals.row_sum};
  }

  // Writes the old columns and the hidden ones.
  void write_rest(SoftmaxState old, SoftmaxState whole, float* scratch) const {
    const auto zero = [&](int64_t at, int64_t count) { clear(simd_, probs(at, count)); };
    hidden_.for_each_piece(zero);
    if (old.is_empty()) {
      old_.for_each_piece(zero);
      return;
    }
    old_.for_each_piece([&](int64_t at, int64_t count) {
      simd_.read(slice_of(s_.old_probs, s_.type, at_.of[RowSoftmax::kOldProbs], at, count),
                 scratch);
      simd_.write_scaled(probs(at, count), scratch, whole.factor_for(old));
    });
  }

  const RowSoftmax& s_;
  const Kernels& simd_;
  RowAxes<RowSoftmax::kOperands>::Steps at_;
  Interval old_{};
  Interval seen_{};    // in the columns of scores
  Interval hidden_{};  // in those of probs
};

// The rows have at most kMaxSpans spans in all.
void run_long_rows(const RowSoftmax& s, const Kernels& simd, int64_t first_row, int64_t rows,
                   Workspace workspace) {
  const int64_t spans = spans_of(s);
  const auto for_each_span = [&](const auto& body) {
    parallel_for(rows * spans, span_work(s), workspace, scratch_of(s),
                 [&](int64_t i, float* scratch) {
                   body(i, Span(s, simd, first_row + i / spans, i % spans, spans), scratch);
                 });
  };
  SoftmaxState parts[kMaxSpans];
  // Each row's old lse is copied, since the new one may take its place.
  SoftmaxState old[kMaxSpans / 2];
  for_each_span([&](int64_t i, const Span& span, float* scratch) {
    parts[i] = span.measure(scratch);
    if (i % spans == 0) old[i / spans] = span.old_state();
  });
  for_each_span([&](int64_t i, const Span& span, float* scratch) {
    const int64_t row = i / spans;
    SoftmaxState whole = old[row];
    for (int64_t part = 0; part < spans; ++part) whole.add(parts[row * spans + part]);
    span.write(old[row], whole, scratch);
    if (i % spans == 0) span.write_lse(whole);
  });
}

// Cuts the last of the axes that number the rows into RowBlocks.
class RowBlocks {
 public:
  explicit RowBlocks(const RowSoftmax& s)
      : s_(s),
        run_(s.rows.rank > 0 ? s.rows.shape[s.rows.rank - 1] : 1),
        per_run_(ceil_div<int64_t>(run_, RowBlock::kMaxRows)) {}

  // Whether rows are better off with a lane each.
  bool suit() const {
    if (s_.old_lse != nullptr || s_.columns == 0 || run_ < kLeastRun) return false;
    const auto& step = s_.rows.strides[s_.rows.rank - 1];
    return s_.columns <= kFewColumns || step.of[RowSoftmax::kScores] == 1 ||
           step.of[RowSoftmax::kProbs] == 1;
  }

  int64_t count() const { return s_.rows.count / run_ * per_run_; }
  double work() const {
    return 32 * static_cast<double>(most_rows()) * static_cast<double>(s_.columns + 4);
  }
  int64_t scratch() const {
    return round_up<int64_t>(most_rows(), kMaxPanelRows) * RowBlock::entries_of(s_);
  }

  RowBlock operator[](int64_t i) const {
    const int64_t first = i % per_run_ * RowBlock::kMaxRows;
    return {i / per_run_ * run_ + first, static_cast<int>(lesser(most_rows(), run_ - first))};
  }

 private:
  static constexpr int64_t kLeastRun = 8;
  static constexpr int64_t kFewColumns = 128;

  int64_t most_rows() const { return lesser<int64_t>(run_, RowBlock::kMaxRows); }

  const RowSoftmax& s_;
  int64_t run_;  // the rows on that axis
  int64_t per_run_;
};

}  // namespace

void plan_softmax(const Queue& /*queue*/, const RowSoftmax& s, flashattn_plan& plan) {
  const auto choose = [&](const char* method, int64_t tasks, double work, int64_t scratch) {
    add_kernel(plan, {FLASHATTN_KERNEL_SOFTMAX},
               sizeof(float) * scratch * threads_for(tasks, work));
    describe(plan, "cpu %s %s, softmax of %s", instruction_set(), name_of(s.type), method);
  };
  const RowBlocks blocks(s);
  if (blocks.suit())
    return choose("rows in panels", blocks.count(), blocks.work(), blocks.scratch());
  const int64_t spans = spans_of(s);
  choose(spans == 1 ? "whole rows" : "rows in spans", s.rows.count * spans, span_work(s),
         scratch_of(s));
}

void softmax(const Queue& /*queue*/, const RowSoftmax& s, Workspace workspace) {
  const Kernels& simd = kernels();
  const RowBlocks blocks(s);
  if (blocks.suit()) {
    parallel_for(blocks.count(), blocks.work(), workspace, blocks.scratch(),
                 [&](int64_t i, float* scratch) { simd.softmax_block(s, blocks[i], scratch); });
    return;
  }
  const int64_t spans = spans_of(s);
  if (spans == 1) {
    parallel_for(s.rows.count, span_work(s), workspace, scratch_of(s),
                 [&](int64_t row, float* scratch) { Span(s, simd, row, 0, 1).run_alone(scratch); });
    return;
  }
  const int64_t together = kMaxSpans / spans;
  for (int64_t row = 0; row < s.rows.count; row += together) {
    run_long_rows(s, simd, row, lesser(together, s.rows.count - row), workspace);
  }
}

}  // namespace flashattn::cpu
