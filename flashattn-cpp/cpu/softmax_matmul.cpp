// Cuts softmax(scores) * V into blocks of rows, and runs them on the threads.

#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/processor.h"
#include "cpu/softmax_state.h"

namespace flashattn::cpu {
namespace {

// Blocks consist of whole panels, whose arithmetic does not depend on their neighbours.
struct Blocks {
  int64_t head_rows;  // of each key head
  int64_t rows;
  int64_t per_head;
  int64_t count;
  double work_of_each;
  int64_t scratch;  // of each thread, in floats

  explicit Blocks(const SoftmaxMatmul& m) : head_rows(int64_t{m.queries} * m.group()) {
    const int64_t heads = int64_t{m.batch} * m.k_heads;
    const int64_t cuts = ceil_div(int64_t{threads()} * kPiecesPerThread, heads);
    const auto rounded = [](int64_t wanted) {
      return lesser<int64_t>(round_up<int64_t>(wanted, kMaxPanelRows), ScoreBlock::kMaxRows);
    };
    rows = rounded(ceil_div(head_rows, cuts));
    per_head = ceil_div(head_rows, rows);
    count = heads * per_head;
    work_of_each = static_cast<double>(rows) * (m.keys + Load::kRowOverhead) * (m.value_size + 32);
    // Independent of the number of threads, so that a plan survives a change of that.
    scratch = (kTileKeys + rounded(head_rows)) * pitch_of(m.value_size);
  }
};

}  // namespace

void plan_softmax_matmul(const Queue& /*queue*/, const SoftmaxMatmul& m, flashattn_plan& plan) {
  const Blocks blocks(m);
  add_kernel(plan, {FLASHATTN_KERNEL_SOFTMAX_MATMUL},
             sizeof(float) * blocks.scratch * threads_for(blocks.count, blocks.work_of_each));
  describe(plan, "cpu %s %s, softmax matmul in panels of %d rows x %d keys", instruction_set(),
           name_of(m.v.type), kernels().panel_rows, kTileKeys);
}

void softmax_matmul(const Queue& /*queue*/, const SoftmaxMatmul& m, Workspace workspace) {
  const Kernels& simd = kernels();
  const Blocks blocks(m);
  parallel_for(blocks.count, blocks.work_of_each, workspace, blocks.scratch,
               [&](int64_t number, float* scratch) {
                 // The last rows come first: under a causal mask, the call ends on the shortest.
                 const int64_t from_end = blocks.count - 1 - number;
                 const int64_t head = from_end / blocks.per_head;
                 const int64_t first_row = from_end % blocks.per_head * blocks.rows;
                 const ScoreBlock block{
                     static_cast<int>(head / m.k_heads), static_cast<int>(head % m.k_heads),
                     first_row,
                     static_cast<int>(lesser(blocks.rows, blocks.head_rows - first_row))};
                 simd.softmax_matmul(m, block, scratch);
               });
}

}  // namespace flashattn::cpu
