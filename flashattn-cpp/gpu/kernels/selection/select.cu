// Which kernels a selection takes. That depends on a sequence's own number of queries, so that its
// lists do not depend on the rest of the batch.
#include "gpu/device/launch.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/selection/selection.h"
#include "gpu/kernels/selection/work.h"

namespace flashattn::gpu {
namespace {

constexpr int kFewQueries = 8;

Obstacle tile_obstacle(const TileSelector& tiles, const Attention& a) {
  if (tiles.pick == nullptr) return {"this GPU", "has no tuned kernel that selects for prompts"};
  if (a.q.type == Type::kFp32) return {"the type", "is fp32, not fp16 or bf16"};
  if (a.head_size > kLargestTunedHead || a.head_size % 8 != 0) {
    return {"the head size", "is not a multiple of 8 up to 256"};
  }
  return {"q", alignment_obstacle(a.q)};
}

class SelectPlan {
 public:
  SelectPlan(const TileSelector& tiles, const Select& call) : tiles_(tiles) {
    static_cast<Select&>(work_) = call;
    const Attention& a = call.a;
    const int queries = lesser(a.q_tokens, a.most_queries);
    work_.most_blocks = lesser(a.k_tokens, a.most_keys) / call.summaries.block_keys;
    if (queries == 0 || work_.most_blocks == 0) work_.best_blocks = 0;
    if (work_.best_blocks == 0) return;

    work_.few_queries = a.may_have_few_queries(kFewQueries) ? lesser(queries, kFewQueries) : 0;
    row_queries_ = work_.few_queries;
    if (queries > work_.few_queries) {
      obstacle_ = tile_obstacle(tiles, a);
      if (obstacle_) {
        row_queries_ = queries;
      } else {
        work_.packed_size = a.head_size <= 64 ? 64 : round_up(a.head_size, 128);
        work_.packed_steps = ceil_div(work_.most_blocks, kStepBlocks);
        work_.tiles_write_lists = a.kept.queries == 1 && a.kept.heads == 1;
      }
    }
    const bool by_token = a.cu_q && !work_.tiles_write_lists;
    work_.picked_queries = by_token ? 0 : work_.tiles_write_lists ? work_.few_queries : queries;
    const int64_t picked = by_token ? a.q_tokens : int64_t{a.batch} * work_.picked_queries;
    pick_count_ = picked * a.q_heads * work_.best_blocks;
  }

  void report(flashattn_plan& plan) const {
    const auto add = [&](const char* name, int32_t instructions = FLASHATTN_INSTRUCTIONS_VECTOR) {
      add_kernel(plan, {FLASHATTN_KERNEL_SELECT, instructions}, workspace_bytes());
      describe(plan, "%s", name);
    };
    if (work_.few_queries > 0) add("fp32 select for decoding");
    if (work_.packed_size > 0) {
      add("select in tiles", tiles_.instructions);
      describe(plan, ", heads %d", work_.packed_size);
    }
    if (work_.best_blocks == 0) add("select without scores");
    if (obstacle_) {
      add("general select");
      explain(obstacle_, plan);
    }
  }

  void run(const Queue& queue, Workspace workspace) {
    require_workspace(workspace, workspace_bytes());
    auto* start = static_cast<uint8_t*>(workspace.data);
    work_.packed = reinterpret_cast<uint4*>(start);
    work_.scores = reinterpret_cast<float*>(start + operand_bytes());
    work_.picks = reinterpret_cast<int*>(work_.scores + score_count());
    if (work_.few_queries > 0) score_few(queue, work_);
    if (row_queries_ > 0) pick_rows(queue, work_, row_queries_);
    if (work_.packed_size > 0) tiles_.pick(queue, work_);
    unite(queue, work_);
  }

 private:
  uint64_t operand_bytes() const { return work_.packed_size > 0 ? tiles_.packed_bytes(work_) : 0; }

  int64_t score_count() const { return work_.first_score(work_.a.batch, 0, 0); }

  uint64_t workspace_bytes() const {
    return operand_bytes() + score_count() * sizeof(float) + pick_count_ * sizeof(int);
  }

  const TileSelector& tiles_;
  SelectWork work_{};
  Obstacle obstacle_{};
  int row_queries_ = 0;
  int64_t pick_count_ = 0;
};

}  // namespace

void plan_select(const TileSelector& tiles, const Select& call, flashattn_plan& plan) {
  SelectPlan(tiles, call).report(plan);
}

void select_blocks(const TileSelector& tiles, const Queue& queue, const Select& call,
                   Workspace workspace) {
  const OnDevice device(queue);
  SelectPlan(tiles, call).run(queue, workspace);
}

}  // namespace flashattn::gpu
