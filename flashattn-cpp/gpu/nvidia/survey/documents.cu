#include "gpu/device/block.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/nvidia/survey/documents.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 1024;
constexpr int kOwnTokens = 8;  // that a thread takes at a time
// Shorter documents would leave most of a ragged batch's tiles empty.
constexpr int kLeastMeanLength = 128;
// A call with fewer has too little to gain for the further launches.
constexpr int kLeastTokens = 2048;

// Empty and bad ranges become {0, 0}. The survey has reported the bad ones.
FA_DEVICE Range keys_of(const Attention& a, int b, int position) {
  const Range given = a.ranges.row(b, 0, position).at(0);
  const Range keys{given.begin, lesser(given.end, a.k_tokens)};
  return keys.begin >= 0 && keys.begin < keys.end ? keys : Range{0, 0};
}

// A document is a run of tokens whose range is that run, or is empty. One thread block.
__global__ void __launch_bounds__(kThreads)
    documents_kernel(const __grid_constant__ Attention a, const Documents::Found found,
                     const Divisor length) {
  const int tokens = a.batch * length;
  const auto thread = static_cast<int>(threadIdx.x);
  await_predecessor();
  int count = 0;
  bool fits = true;
  for (int first = 0; first < tokens && fits; first += kThreads * kOwnTokens) {
    const int own = first + thread * kOwnTokens;
    Range keys[kOwnTokens + 1];  // from the token before its own on
#pragma unroll
    for (int i = 0; i <= kOwnTokens; ++i) {
      const int token = clamped(own + i - 1, 0, tokens - 1);
      keys[i] = keys_of(a, token / length, token % length);
    }
    uint32_t starts = 0;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (own + i >= tokens) break;
      const int position = (own + i) % length;
      const Range before = keys[i];
      const Range now = keys[i + 1];
      fits &= now.end == 0 || now.contains(position);
      if (position > 0 && now.begin == before.begin && now.end == before.end) continue;
      starts |= 1U << i;
      fits &= now.end == 0 || now.begin == position;
      fits &= position == 0 || before.end == 0 || before.end == position;
    }
    int total = 0;
    int index = count + block_prefix_sum<kThreads>(count_ones(starts), total) - count_ones(starts);
    count += total;
    fits = all_threads(fits) && count <= found.most;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (!fits || (starts >> i & 1) == 0) continue;
      found.offsets[index] = own + i;
      found.k_len[index++] = keys[i + 1].size();
    }
  }
  for (int i = (fits ? count : 0) + thread; i <= found.most; i += kThreads) {
    found.offsets[i] = fits ? tokens : 0;
    found.k_len[i] = 0;
  }
  for (int b = thread; b < a.batch; b += kThreads) found.q_len[b] = fits ? 0 : int{length};
}

// Calls use(rows) for each tensor that has a row for each token.
template <class Call, class Use>
void for_each_tensor(Call& a, const Use& use) {
  for (auto* rows : {&a.q, &a.k, &a.v, &a.out, &a.lse, &a.row_max, &a.row_sum}) use(*rows);
}

}  // namespace

bool may_be_documents(const Attention& a) {
  const int64_t tokens = int64_t{a.batch} * a.q_tokens;
  bool sequences_abut = true;
  for_each_tensor(a, [&](const Rows& t) {
    sequences_abut &= a.batch == 1 || t.batch_stride == a.q_tokens * t.token_stride;
  });
  return a.survey && a.ranges.count == 1 && a.tables_differ_by_query() &&
         !a.tables_differ_by_head() && a.q_tokens == a.k_tokens && a.diagonal == 0 &&
         a.chunk == 0 && sequences_abut && a.q_tokens >= kLeastMeanLength &&
         kLeastTokens <= tokens && tokens <= kMaxTokens;
}

Documents::Documents(const Kernels<Attention>& forward, const AttentionTask& task, void* workspace)
    : queue_(task.queue), carver_(workspace), ragged_(task.call), masked_(task.call) {
  const Attention& a = task.call;
  const int tokens = a.batch * a.q_tokens;
  const int most = tokens / kLeastMeanLength + a.batch;
  found_ = {most, carver_.take<int>(most + 1), carver_.take<int>(most + 1),
            carver_.take<int>(a.batch)};
  masked_.q_len = {found_.q_len, 1};

  for_each_tensor(ragged_, [](Rows& t) { t.batch_stride = 0; });
  ragged_.batch = most;
  ragged_.q_tokens = ragged_.k_tokens = tokens;
  ragged_.cu_q = ragged_.cu_k = {found_.offsets, 1};
  ragged_.k_len = {found_.k_len, 1};
  ragged_.ranges = {};
  ragged_.survey = {};

  const Workspace space{workspace != nullptr ? carver_.at(carver_.bytes()) : nullptr, UINT64_MAX};
  is_routed_ = ragged_route_.emplace(queue_, space).add_tuned(forward, ragged_) &&
               masked_route_.emplace(queue_, space).add_tuned(forward, masked_);
}

uint64_t Documents::workspace_bytes() const {
  return carver_.bytes() +
         greater(ragged_route_->workspace_bytes(), masked_route_->workspace_bytes());
}

void Documents::describe(flashattn_plan& plan) const { masked_route_->describe(plan); }

void Documents::run() const {
  launch<documents_kernel>(queue_, {1, kThreads}, masked_, found_, Divisor(masked_.q_tokens));
  masked_route_->run();
  ragged_route_->run();
}

}  // namespace flashattn::gpu::nvidia
