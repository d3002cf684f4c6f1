#include "gpu/kernels/decode/decode.h"
#include "gpu/kernels/general/general.h"
#include "gpu/nvidia/gather/copy.h"
#include "gpu/nvidia/gather/gather.h"
#include "gpu/nvidia/kernels.h"

namespace flashattn::gpu::nvidia {
namespace {

// What a round gathers, unless one sequence is more.
constexpr int64_t kQuotaBytes = int64_t{256} << 20;
// Each round costs its launches even if it is empty. So where only the device knows how many
// sequences are long, a call gets one more for each so many rows of q, and the rest is decoded.
constexpr int64_t kRowsPerRound = 1 << 16;

// The queries from which gathering is faster than reading the cache once for each tile.
int least_queries(const Attention& a) {
  constexpr int kDecodedTiles = 4;
  constexpr int kChunkRows = 1024;
  if (!has_quantised_cache(a)) return ceil_div(kChunkRows, a.group());
  return kDecodedTiles * tile_tokens(a) + 1;
}

const char* side_obstacle(const Attention& a, const Rows& rows) {
  if (keeps_codes(a)) return alignment_obstacle(rows);
  const int octet = 8 * bytes_of(rows.type) / channels_per_element(rows.type);
  const auto strides =
      (rows.batch_stride | rows.token_stride | rows.head_stride) * bytes_of(rows.type);
  const bool aligned = (reinterpret_cast<uintptr_t>(rows.data) | strides) % octet == 0;
  return rows.channel_stride == 1 && aligned ? nullptr : "is not in aligned runs of 8 channels";
}

// The gathered call and the rest, and their routes.
class Parts {
 public:
  Parts(const GatherKernels& kernels, const Queue& queue, const Attention& a, void* workspace)
      : queue_(queue), carver_(workspace), gathered_(a), rest_(a) {
    gather_.a = a;
    for (int** array : {&gather_.q_len, &gather_.k_len, &gather_.k_start, &gather_.blocks_through,
                        &gather_.rest_q_len}) {
      *array = carver_.take<int>(a.batch);
    }
    rest_.q_len = {gather_.rest_q_len, 1};
    rest_.shared_prefix = false;
    const bool rest_is_tuned = Route<Attention>(queue, {}).add_tuned(kernels.rest, rest_);
    plan_rounds(a, rest_is_tuned);
    redirect(a);

    const Workspace space{workspace != nullptr ? carver_.at(carver_.bytes()) : nullptr, UINT64_MAX};
    const bool in_chunks = !gather_.a.kept && !is_wide(a) && kernels.chunks_pay(queue, a);
    is_routed_ = gathered_route_.emplace(queue, space)
                     .add_tuned(in_chunks ? kernels.chunks : kernels.forward, gathered_);
    rest_route_.emplace(queue, space);
    const bool may_leave_fp16 = a.q.type == Type::kFp16 && has_quantised_cache(a);
    if (is_routed_ && (may_leave_fp16 || (a.has_query_lengths() && rest_is_tuned)))
      rest_route_->add(kernels.rest, rest_);
  }

  bool pay() const { return is_routed_ && gather_.a.q_tokens >= gather_.least_queries; }

  uint64_t workspace_bytes() const {
    return carver_.bytes() +
           greater(gathered_route_->workspace_bytes(), rest_route_->workspace_bytes());
  }

  void describe(flashattn_plan& plan) const {
    gathered_route_->describe(plan);
    // With fp16, the general kernel may stand by for numbers beyond its range.
    if (!rest_route_->is_general()) rest_route_->describe(plan);
  }

  void run() const {
    for (int round = 0; round < gather_.rounds; ++round) {
      launch_gather(queue_, gather_, round);
      gathered_route_->run();
    }
    rest_route_->run();
  }

 private:
  void plan_rounds(const Attention& a, bool rest_is_tuned) {
    const int least = rest_is_tuned ? least_queries(a) : 1;
    const int64_t each = ceil_div(a.k_tokens, kGatherKeys);
    const int64_t sequences = a.cu_q ? clamped(a.q_tokens / least, 1, a.batch) : a.batch;
    const int64_t most = a.cu_k ? each + sequences : each * sequences;
    const int64_t block_bytes =
        int64_t{bytes_of(a.q.type)} * kGatherKeys * a.k_heads * (a.head_size + a.value_size);
    const int64_t quota = greater(kQuotaBytes / block_bytes, each);
    const bool at_once = most <= quota + each;
    int64_t rounds = at_once ? 1 : ceil_div(most - each, quota);
    if (a.has_query_lengths() && rest_is_tuned && !a.batch_invariant) {
      const int64_t rows = int64_t{a.cu_q ? 1 : a.batch} * a.q_tokens * a.q_heads;
      rounds = lesser(rounds, 1 + rows / kRowsPerRound);
    }
    gather_.least_queries = least;
    gather_.rounds = static_cast<int>(rounds);
    gather_.quota = static_cast<int>(quota);
    gather_.room = static_cast<int>(lesser(most, quota + each));
  }

  void redirect(const Attention& a) {
    const int tokens = gather_.room * kGatherKeys;
    const auto take = [&](uint8_t*& data, Type own, int channels) {
      const Type type = keeps_codes(a) ? own : a.q.type;
      const int64_t token_stride = int64_t{a.k_heads} * channels;
      data = carver_.take<uint8_t>(tokens * token_stride * bytes_of(type));
      return Rows{data, type, 0, token_stride, a.k_heads > 1 ? channels : 0, 1};
    };
    gathered_.k = take(gather_.k, a.k.type, a.head_size);
    gathered_.v = take(gather_.v, a.v.type, a.value_size);
    gathered_.k_tokens = tokens;
    gathered_.q_len = {gather_.q_len, 1};
    gathered_.k_len = {gather_.k_len, 1};
    gathered_.cu_k = {gather_.k_start, 1};
    gathered_.pages = {};
    gathered_.k_quantisation = gathered_.v_quantisation = {};
    gathered_.values_from_keys = gathered_.shared_prefix = false;
    gathered_.precision = rest_.precision = Precision::kExact;
  }

  const Queue& queue_;
  Carver carver_;
  Gather gather_{};
  Attention gathered_;
  Attention rest_;
  std::optional<Route<Attention>> gathered_route_;
  std::optional<Route<Attention>> rest_route_;
  bool is_routed_;
};

}  // namespace

GatherKernels::GatherKernels(const AttentionKernel& chunks, const AttentionKernel& forward,
                             const AttentionKernel& wide_prompts, const Kernels<Attention>& others)
    : chunks_pay(chunks.pays),
      chunks{chunks, forward},
      forward{forward},
      rest{decode(), chunks, forward, decode_prompts(), general::forward()} {
  this->chunks.front().pays = nullptr;
  const auto wide = {wide_decode(), wide_chunk(), wide_prompts, wide_forward()};
  this->forward.insert(this->forward.end(), wide);
  rest.insert(rest.end() - 1, wide);
  for (Kernels<Attention>* list : {&this->chunks, &this->forward})
    list->insert(list->end(), others.begin(), others.end());
}

Obstacle gather_obstacle(const Attention& a) {
  if (const Obstacle obstacle = row_size_obstacle(a)) return obstacle;
  if (a.k.type == Type::kMla656) return {"k", "has type mla656"};
  if (int64_t{a.k_tokens} * a.k_heads > kMaxTokens / 4) return {"k", "has too many rows"};
  if (const char* why = side_obstacle(a, a.k)) return {"k", why};
  return {"v", side_obstacle(a, a.v)};
}

bool gather_pays(const GatherKernels& kernels, const Queue& queue, const Attention& a) {
  return Parts(kernels, queue, a, nullptr).pay();
}

uint64_t gather_workspace(const GatherKernels& kernels, const AttentionTask& task) {
  return Parts(kernels, task.queue, task.call, nullptr).workspace_bytes();
}

void describe_gather(const GatherKernels& kernels, const AttentionTask& task,
                     flashattn_plan& plan) {
  Parts(kernels, task.queue, task.call, nullptr).describe(plan);
}

void run_gather(const GatherKernels& kernels, const AttentionTask& task, void* workspace) {
  Parts(kernels, task.queue, task.call, workspace).run();
}

}  // namespace flashattn::gpu::nvidia
