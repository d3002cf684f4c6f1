// Repacking: the tensors of a call whose rows cannot be moved 16 bytes at a time get twins in the
// workspace, over which the tuned kernels run. So do fp32 tensors that `precision` lets it round.
// See docs/kernels/wide.md.
#include "gpu/dispatch/carver.h"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/repack/copy.h"

namespace flashattn::gpu::nvidia {
namespace {

// Of the twins of a paged cache, which have room for every entry of the table.
constexpr double kMostPagedBytes = 1 << 30;

// With fewer rows for each key head, or fewer keys, rounding takes longer than it saves.
constexpr int kLeastRoundedTokens = 256;

constexpr Features kCarried =
    kBasicFeatures + kScoreFeatures + Features{Feature::kFp32, Feature::kRanges, Feature::kDropout};

bool rounds_to_bf16(const Attention& a) {
  const auto suits = [](const Rows& t) { return t.type == Type::kFp32 || t.type == Type::kBf16; };
  return a.precision == Precision::kBf16 && suits(a.k) && suits(a.v) &&
         (a.bias.data == nullptr || suits(a.bias)) && a.probs.data == nullptr &&
         !a.batch_invariant && int64_t{a.mean_queries()} * a.group() >= kLeastRoundedTokens &&
         a.mean_keys() >= kLeastRoundedTokens;
}

Type twin_type(const Attention& a, const Rows& rows) {
  return rows.type == Type::kFp32 && rounds_to_bf16(a) ? Type::kBf16 : rows.type;
}

bool needs_twin(const Attention& a, const Rows& rows, int channels) {
  return !is_quantised(rows.type) && (channels % 8 != 0 || alignment_obstacle(rows) != nullptr ||
                                      twin_type(a, rows) != rows.type);
}

bool cache_needs_twin(const Attention& a) {
  return needs_twin(a, a.k, a.head_size) ||
         (!a.values_from_keys && needs_twin(a, a.v, a.value_size));
}

// The twins of a call's tensors, and the call over them.
template <class Call>
class Twins {
 public:
  Twins(const Call& call, void* workspace) : carver_(workspace), left_(call) { redirect(left_); }

  const Call& call() const { return left_; }
  uint64_t workspace_bytes() const { return carver_.bytes(); }

  void pack(const Queue& queue) const {
    for (int i = 0; i < inputs_; ++i) pack_rows(queue, given_, tensors_[i]);
  }

  void unpack(const Queue& queue) const {
    for (int i = inputs_; i < count_; ++i) unpack_rows(queue, given_, tensors_[i]);
  }

 private:
  void redirect(Attention& a) {
    given_ = a;
    add_like_q(a.q, a.head_size, Tokens::kQueries);
    if (!a.pages) {
      add_like_k(a.k, a.head_size, Tokens::kKeys);
      if (!a.values_from_keys) add_like_k(a.v, a.value_size, Tokens::kKeys);
    } else if (cache_needs_twin(a)) {
      add_pages(a);
    }
    if (a.values_from_keys) a.v = a.k;
    a.precision = Precision::kExact;
    inputs_ = count_;
    add_like_q(a.out, a.value_size, Tokens::kQueries);
    pad_heads(a);
  }

  // The tuned kernels write every row of a gradient. They take out in any layout, and in 16 bits
  // d_out too.
  void redirect(Backward& call) {
    Attention& a = call.a;
    given_ = a;
    add_like_q(a.q, a.head_size, Tokens::kQueries);
    add_like_k(a.k, a.head_size, Tokens::kAll);
    add_like_k(a.v, a.value_size, Tokens::kAll);
    if (a.value_size % 8 != 0) add_like_q(a.out, a.value_size, Tokens::kQueries);
    if (a.value_size % 8 != 0 || a.q.type == Type::kFp32)
      add_like_q(call.d_out, a.value_size, Tokens::kQueries);
    inputs_ = count_;
    add_like_q(call.dq, a.head_size, Tokens::kAll);
    add_like_k(call.dk, a.head_size, Tokens::kAll);
    add_like_k(call.dv, a.value_size, Tokens::kAll);
    pad_heads(a);
  }

  static void pad_heads(Attention& a) {
    a.head_size = round_up(a.head_size, 8);
    a.value_size = round_up(a.value_size, 8);
  }

  void add_like_q(Rows& rows, int channels, Tokens which) {
    if (needs_twin(given_, rows, channels))
      add_tokens(rows, given_.cu_q, given_.q_tokens, given_.q_heads, channels, which);
  }

  void add_like_k(Rows& rows, int channels, Tokens which) {
    if (needs_twin(given_, rows, channels))
      add_tokens(rows, given_.cu_k, given_.k_tokens, given_.k_heads, channels, which);
  }

  void add_tokens(Rows& rows, Ints offsets, int tokens, int heads, int channels, Tokens which) {
    const int entries = offsets ? 1 : given_.batch;
    add(rows, entries, tokens,
        {rows,
         {},
         which,
         which == Tokens::kAll ? entries : given_.batch,
         tokens,
         heads,
         channels,
         {}});
  }

  // One table serves k and v, so both get twins.
  void add_pages(Attention& a) {
    const int each = ceil_div(a.k_tokens, a.pages.size);
    const int count = a.batch * each;
    const Matrix<int32_t> table{carver_.take<int32_t>(count), each, 1};
    const auto add_side = [&](Rows& rows, int channels) {
      add(rows, count, a.pages.size,
          {rows, {}, Tokens::kKeys, a.batch, a.k_tokens, a.k_heads, channels, table});
    };
    add_side(a.k, a.head_size);
    if (!a.values_from_keys) add_side(a.v, a.value_size);
    a.pages = {{table.data, each, 1}, a.pages.size, count};
    a.shared_prefix = false;
  }

  // Gives `rows` a twin whose first two axes have these extents.
  void add(Rows& rows, int entries, int tokens, Repacking tensor) {
    const int64_t head = round_up(tensor.channels, 8);
    const int64_t token = head * tensor.heads;
    const int64_t entry = token * tokens;
    const Type type = twin_type(given_, rows);
    rows = tensor.packed = {carver_.take<uint8_t>(entry * entries * bytes_of(type)),
                            type,
                            entries > 1 ? entry : 0,
                            tokens > 1 ? token : 0,
                            tensor.heads > 1 ? head : 0,
                            1};
    tensors_[count_++] = tensor;
  }

  Carver carver_;
  Call left_;
  Attention given_{};
  Repacking tensors_[8]{};  // inputs first
  int inputs_ = 0;
  int count_ = 0;
};

bool wants(const Attention& a) {
  return needs_twin(a, a.q, a.head_size) || needs_twin(a, a.out, a.value_size) ||
         cache_needs_twin(a);
}

bool wants(const Backward& call) {
  const Attention& a = call.a;
  return needs_twin(a, a.q, a.head_size) || cache_needs_twin(a) ||
         needs_twin(a, call.dq, a.head_size) || needs_twin(a, call.dk, a.head_size) ||
         needs_twin(a, call.dv, a.value_size) ||
         (a.q.type == Type::kFp32 && needs_twin(a, call.d_out, a.value_size));
}

Obstacle why_not(const Attention& a) {
  if (a.k_tokens == 0 || a.k.data == nullptr) return {"k", "is empty"};
  if (has_quantised_cache(a)) {
    return cache_needs_twin(a) ? Obstacle{"k and v", "differ in type"} : row_size_obstacle(a);
  }
  if (!a.pages || !cache_needs_twin(a)) return {};
  // The limit on bytes would let the size of the batch decide a sequence's kernel.
  if (a.batch_invariant) return {"batch_invariant", "is set with pages"};
  const double bytes = 1.0 * bytes_of(twin_type(a, a.k)) * a.batch * a.k_tokens * a.k_heads *
                       (round_up(a.head_size, 8) + round_up(a.value_size, 8));
  return {"page_table", bytes > kMostPagedBytes ? "has room for over 1 GiB" : nullptr};
}

Obstacle why_not(const Backward& call) { return why_not(call.a); }

template <class Call>
Kernel<Call> repacking(Features accepts) {
  using Own = Twins<Call>;
  return {
      .name = "repack",
      .id = {FLASHATTN_KERNEL_GATHER},
      .accepts = accepts,
      .wants = wants,
      .why_not = why_not,
      .prepared_call = [](const Call& call, void* space) { return Own(call, space).call(); },
      .deliver = [](const Task<Call>& task,
                    void* space) { Own(task.call, space).unpack(task.queue); },
      .workspace_bytes =
          [](const Task<Call>& task) { return Own(task.call, nullptr).workspace_bytes(); },
      .run = [](const Task<Call>& task, void* space) { Own(task.call, space).pack(task.queue); }};
}

}  // namespace

AttentionKernel repack() {
  return repacking<Attention>(kCarried + kCacheFeatures +
                              Features{Feature::kTree, Feature::kProbs});
}

BackwardKernel repack_backward() {
  return repacking<Backward>(kCarried + Features{Feature::kDeterministic, Feature::kBiasGradient});
}

}  // namespace flashattn::gpu::nvidia
