#include "gpu/device/block.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/nvidia/survey/documents.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 1024;
constexpr int kOwnTokens = 8;  // that a thread takes at a time, a warp apart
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
    documents_kernel(const __grid_constant__ Attention a, const FoundDocuments found,
                     const Divisor length) {
  const int tokens = a.batch * length;
  const auto thread = static_cast<int>(threadIdx.x);
  const int lane = lane_index();
  await_predecessor();
  int count = 0;
  bool fits = true;
  for (int first = 0; first < tokens && fits; first += kThreads * kOwnTokens) {
    const auto token = [&](int i) {
      return first + (thread - lane) * kOwnTokens + i * kLanes + lane;
    };
    Range keys[kOwnTokens + 1];  // from the token before its own on
#pragma unroll
    for (int i = 0; i <= kOwnTokens; ++i) {
      const int own = clamped(token(i - 1), 0, tokens - 1);
      keys[i] = keys_of(a, own / length, own % length);
    }
    uint32_t starts[kOwnTokens];  // a bit for each lane
    int warp_count = 0;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const Range now = keys[i + 1];
      const Range passed = lane == kLanes - 1 ? keys[i] : now;
      const int source = (lane + kLanes - 1) % kLanes;
      const Range before{shuffle(passed.begin, source), shuffle(passed.end, source)};
      const int position = token(i) % length;
      const bool exists = token(i) < tokens;
      const bool is_start =
          exists && (position == 0 || now.begin != before.begin || now.end != before.end);
      if (exists) fits &= now.end == 0 || now.contains(position);
      if (is_start) fits &= now.end == 0 || now.begin == position;
      if (is_start) fits &= position == 0 || before.end == 0 || before.end == position;
      warp_count += count_ones(starts[i] = ballot(is_start));
    }
    int total = 0;
    int index = count + block_prefix_sum<kThreads>(lane == 0 ? warp_count : 0, total) - warp_count;
    count += total;
    fits = all_threads(fits) && count <= found.most;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      if (fits && (starts[i] >> lane & 1) != 0) {
        const int own = index + count_ones(starts[i] & ((1U << lane) - 1));
        found.offsets[own] = token(i);
        found.k_len[own] = keys[i + 1].size();
      }
      index += count_ones(starts[i]);
    }
  }
  for (int i = (fits ? count : 0) + thread; i <= found.most; i += kThreads) {
    found.offsets[i] = fits ? tokens : 0;
    found.k_len[i] = 0;
  }
  for (int b = thread; b < a.batch; b += kThreads) found.lengths[b] = fits ? 0 : int{length};
}

// Calls use(rows) for each tensor that has a row for each token.
template <class Use>
void for_each_tensor(Attention& a, const Use& use) {
  for (Rows* rows : {&a.q, &a.k, &a.v, &a.out, &a.lse, &a.row_max, &a.row_sum}) use(*rows);
}

template <class Use>
void for_each_tensor(Backward& call, const Use& use) {
  for_each_tensor(call.a, use);
  for (Rows* rows : {&call.d_out, &call.d_lse, &call.dq, &call.dk, &call.dv}) use(*rows);
}

}  // namespace

template <class Call>
bool Documents<Call>::are_possible(const Call& call) {
  const Attention& a = attention_of(call);
  const int64_t tokens = int64_t{a.batch} * a.q_tokens;
  if (!(a.survey && a.ranges.count == 1 && a.tables_differ_by_query() &&
        !a.tables_differ_by_head() && a.q_tokens == a.k_tokens && a.diagonal == 0 && a.chunk == 0 &&
        a.q_tokens >= kLeastMeanLength && kLeastTokens <= tokens && tokens <= kMaxTokens)) {
    return false;
  }
  bool sequences_abut = true;
  Call copy = call;
  for_each_tensor(copy, [&](const Rows& t) {
    sequences_abut &= a.batch == 1 || t.batch_stride == a.q_tokens * t.token_stride;
  });
  return sequences_abut;
}

template <class Call>
Documents<Call>::Documents(const Kernels<Call>& kernels, const Task<Call>& task, void* workspace)
    : queue_(task.queue), carver_(workspace), ragged_(task.call), masked_(task.call) {
  Attention& masked = attention_of(masked_);
  const int tokens = masked.batch * masked.q_tokens;
  const int most = tokens / kLeastMeanLength + masked.batch;
  found_ = {most, carver_.take<int>(most + 1), carver_.take<int>(most + 1),
            carver_.take<int>(masked.batch)};
  masked.q_len = {found_.lengths, 1};

  for_each_tensor(ragged_, [](Rows& t) { t.batch_stride = 0; });
  Attention& ragged = attention_of(ragged_);
  ragged.batch = most;
  ragged.q_tokens = ragged.k_tokens = tokens;
  ragged.cu_q = ragged.cu_k = {found_.offsets, 1};
  ragged.k_len = {found_.k_len, 1};
  ragged.ranges = {};
  ragged.survey = {};
  if constexpr (std::is_same_v<Call, Backward>) {
    masked.k_len = masked.q_len;
    masked_.is_chosen = found_.lengths;
    ragged_.is_chosen = found_.offsets + most;
  }

  const Workspace space{workspace != nullptr ? carver_.at(carver_.bytes()) : nullptr, UINT64_MAX};
  is_routed_ = ragged_route_.emplace(queue_, space).add_tuned(kernels, ragged_) &&
               masked_route_.emplace(queue_, space).add_tuned(kernels, masked_);
}

template <class Call>
uint64_t Documents<Call>::workspace_bytes() const {
  return carver_.bytes() +
         greater(ragged_route_->workspace_bytes(), masked_route_->workspace_bytes());
}

template <class Call>
void Documents<Call>::describe(flashattn_plan& plan) const {
  masked_route_->describe(plan);
}

template <class Call>
void Documents<Call>::run() const {
  const Attention& a = attention_of(masked_);
  launch<documents_kernel>(queue_, {1, kThreads}, a, found_, Divisor(a.q_tokens));
  masked_route_->run();
  ragged_route_->run();
}

template class Documents<Attention>;
template class Documents<Backward>;

}  // namespace flashattn::gpu::nvidia
