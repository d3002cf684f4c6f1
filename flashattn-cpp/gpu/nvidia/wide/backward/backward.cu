#include "gpu/dispatch/carver.h"
#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/wide/backward/backward.h"

namespace flashattn::gpu::nvidia {
namespace {

// Each round reads and writes all sums of dq, which fewer tiles would not pay for.
constexpr int kLeastRoundTiles = 4;
// A round takes more, as far as its scores fit these bytes, until each multiprocessor has so many
// jobs of dk and dv.
constexpr int64_t kRoundBytes = int64_t{512} << 20;
constexpr int kWantedKeyJobs = 4;

class Rounds {
 public:
  Rounds(const BackwardTask& task, void* workspace)
      : plan_(task.call, {kWideSide, kWideSide, task.call.a.head_size, task.call.a.value_size,
                          task.queue.multiprocessors, false}),
        carver_(workspace),
        tiles_(ceil_div(task.call.a.k_tokens, kWideSide)) {
    const Attention& a = task.call.a;
    const int64_t units = plan_.most_units();
    const int64_t fitting = kRoundBytes / (units * int64_t{sizeof(StoredScores)});
    const int64_t tile_jobs = int64_t{a.batch} * a.k_heads * key_strips(a);
    const int64_t wanted =
        ceil_div<int64_t>(kWantedKeyJobs * task.queue.multiprocessors, tile_jobs);
    const int rounds =
        ceil_div(tiles_, greater(static_cast<int>(lesser(wanted, fitting)), kLeastRoundTiles));
    round_tiles_ = ceil_div(tiles_, rounds);
    carver_.take<uint8_t>(plan_.workspace_bytes());
    scores_ = carver_.take<StoredScores>(units * round_tiles_);
    if (rounds > 1)
      query_sums_ = carver_.take<float>(units * strips_of(a.head_size) * kWideSide * kWideSide);
  }

  uint64_t workspace_bytes() const { return carver_.bytes(); }
  int round_keys() const { return round_tiles_ * kWideSide; }

  void run(const Queue& queue) const {
    WideRound round{
        plan_.start(queue, carver_.at(0), complete_row_terms), scores_, query_sums_, {}};
    for (int first = 0; first < tiles_; first += round_tiles_) {
      round.tiles = {first, first + round_tiles_};
      launch_scores(queue, round);
      launch_gradients(queue, round);
    }
  }

 private:
  BackwardPlan plan_;
  Carver carver_;
  int tiles_;  // of a sequence, at most
  int round_tiles_;
  StoredScores* scores_;
  float* query_sums_ = nullptr;
};

Obstacle why_not(const Backward& call) {
  const Attention& a = call.a;
  if (const Obstacle obstacle = row_size_obstacle(a)) return obstacle;
  if (a.batch == 0 || a.q_tokens == 0) return {"q", "is empty"};
  const std::pair<const char*, const Rows&> tensors[] = {
      {"q", a.q}, {"k", a.k}, {"v", a.v}, {"dq", call.dq}, {"dk", call.dk}, {"dv", call.dv}};
  for (const auto& [name, rows] : tensors) {
    if (const char* why = alignment_obstacle(rows)) return {name, why};
  }
  return {};
}

void describe_rounds(const BackwardTask& task, flashattn_plan& plan) {
  describe(plan, ", %s, rounds of %d keys", name_of(task.call.a.q.type),
           Rounds(task, nullptr).round_keys());
}

}  // namespace

BackwardKernel wide_backward() {
  return {
      .name = "mma.sync wide backward",
      .id = {FLASHATTN_KERNEL_BACKWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
      .accepts = kBasicFeatures + Features{Feature::kSoftcap, Feature::kDeterministic},
      .wants = [](const Backward& call) { return is_wide(call.a); },
      .why_not = why_not,
      .workspace_bytes =
          [](const BackwardTask& task) { return Rounds(task, nullptr).workspace_bytes(); },
      .describe = describe_rounds,
      .run = [](const BackwardTask& task, void* space) { Rounds(task, space).run(task.queue); }};
}

}  // namespace flashattn::gpu::nvidia
