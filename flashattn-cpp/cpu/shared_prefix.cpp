// A cohort's queries go through their shared keys together, as one sequence of the forward kernel.
// Each member decodes its own remainder, and the partial results are merged.
#include "cpu/shared_prefix.h"

#include <algorithm>

#include "cpu/cohort.h"
#include "cpu/parallel.h"
#include "cpu/softmax_state.h"

namespace flashattn::cpu {
namespace {

// Splits decide the order of the sums, so they do not depend on the number of threads.
constexpr int kLeastSplitKeys = 1024;

int count_splits(const Attention& a, int keys) {
  return clamped(keys / kLeastSplitKeys, 1, ceil_div(kMaxSplits, a.k_heads));
}

// Offsets into the common memory, in floats.
struct Memory {
  explicit Memory(const Attention& a)
      : tokens(Cohort::most_tokens(a)),
        pool_tokens(tokens * count_splits(a, a.k_tokens)),
        row_floats(round_up(a.value_size + kSavedRowFloats, kMaxLanes)),
        token_floats(a.q_heads * row_floats),
        parents(round_up<int64_t>(int64_t{tokens} * a.q_heads * a.head_size, 64)),
        totals(parents + round_up(tokens, 64)),
        pool(totals + tokens * token_floats),
        floats(round_up<int64_t>(pool + pool_tokens * token_floats, 64)) {}

  int tokens;
  int pool_tokens;
  int64_t row_floats;  // of a partial result: out, row_max and row_sum
  int64_t token_floats;
  // The cohort's queries come first.
  int64_t parents;
  int64_t totals;  // each token's result so far
  int64_t pool;    // the results of splits that have yet to be merged
  int64_t floats;
};

// The call over shared keys, but for its tensors.
Attention over_shared_keys(Attention a) {
  a.q_tokens = Cohort::most_tokens(a);
  a.parents = {};
  return a;
}

class CohortRun {
 public:
  CohortRun(const Call& call, const Cohort& cohort, float* memory)
      : call_(call), a_(call.a), cohort_(cohort), memory_(a_), start_(memory) {}

  void run() {
    gather_queries();
    decode_remainders();
    for (int i = 0; i < cohort_.shared_count(); ++i) add_splits(cohort_.shared()[i]);
    attend_splits();
    merge_splits(/*is_last=*/true);
  }

 private:
  struct Split : SharedKeys {
    float* results;  // as if they began at the cohort's token 0
  };

  Rows queries() const {
    return {start_, a_.q.type, 0, int64_t{a_.q_heads} * a_.head_size, a_.head_size, 1};
  }
  int32_t* parents() const { return reinterpret_cast<int32_t*>(start_ + memory_.parents); }

  // The call with the cohort's tokens as its queries, which writes partial results.
  Attention partial_call(float* results) const {
    Attention a = a_;
    const auto in_results = [&](int channel) {
      return Rows{results + channel, Type::kFp32, 0, memory_.token_floats, memory_.row_floats, 1};
    };
    a.q = queries();
    if (a.parents) a.parents = {parents(), 0, 1};
    a.out = in_results(0);
    a.row_max = in_results(a.value_size);
    a.row_sum = in_results(a.value_size + 1);
    a.q_rotary = a.lse = {};
    a.sinks = {};
    return a;
  }

  // Calls body(the cohort's token, its sequence, its token in q) on the threads.
  template <class Body>
  void for_each_token(const Body& body) const {
    const double work = 32.0 * a_.q_heads * a_.head_size * cohort_.tokens() / cohort_.size();
    parallel_for(cohort_.size(), work, {}, 0, [&](int64_t i, float* /*scratch*/) {
      const Remainder& member = cohort_.members()[i];
      const int first = cohort_.first_token(static_cast<int>(i));
      for (int query = 0; query < member.sequence.q_len; ++query) {
        body(first + query, member.batch, member.sequence.q_start + query);
      }
    });
  }

  void gather_queries() const {
    const int in_q = a_.q_rotary.data != nullptr ? a_.value_size : a_.head_size;
    for_each_token([&](int token, int b, int q_token) {
      if (a_.parents) parents()[token] = a_.parents.at(b, q_token);
      alignas(64) float row[kMaxHeadSize + kMaxLanes];
      for (int head = 0; head < a_.q_heads; ++head) {
        call_.simd.read(row_of(a_.q, b, q_token, head, in_q), row);
        if (in_q < a_.head_size) {
          call_.simd.read(row_of(a_.q_rotary, b, q_token, head, a_.head_size - in_q), row + in_q);
        }
        call_.simd.write(row_of(queries(), 0, token, head, a_.head_size), row);
      }
    });
  }

  void decode_remainders() const {
    Remainder remainders[Cohort::kMaxRows];
    for (int i = 0; i < cohort_.size(); ++i) {
      remainders[i] = cohort_.members()[i];
      remainders[i].sequence.q_start = cohort_.first_token(i);
    }
    const Attention a = partial_call(start_ + memory_.totals);
    run_decode({a, call_.simd, call_.workspace, call_.seats, false}, remainders, cohort_.size());
  }

  // Empties a full pool first.
  void add_splits(const SharedKeys& shared) {
    const int size = ceil_div(shared.keys.size(), count_splits(a_, shared.keys.size()));
    for (int key = shared.keys.begin; key < shared.keys.end; key += size) {
      if (count_ == kMaxSplits || pooled_ + shared.tokens.size() > memory_.pool_tokens) {
        attend_splits();
        merge_splits(/*is_last=*/false);
      }
      splits_[count_++] = {
          {shared.batch, shared.tokens, overlap({key, key + size}, shared.keys)},
          start_ + memory_.pool + (pooled_ - shared.tokens.begin) * memory_.token_floats};
      pooled_ += shared.tokens.size();
    }
  }

  void attend_splits() const {
    const ForwardLayout layout = lay_out_forward(over_shared_keys(a_));
    Load load;
    int most_rows = 0;
    for (int i = 0; i < count_; ++i) {
      const int rows = splits_[i].tokens.size() * a_.group();
      load.add(a_, 1, rows, splits_[i].keys.size());
      most_rows = greater(most_rows, rows);
    }
    const int seats = load.useful_threads(call_.seats);
    const int block_rows = rows_per_block(load, seats, layout.block_rows, call_.simd.panel_rows);
    const int64_t blocks = ceil_div(most_rows, block_rows);  // at most, of a split and key head

    Tickets tickets;
    run_together(seats, [&](int seat) {
      float* const scratch = call_.workspace + int64_t{seat} * layout.floats;
      for (int64_t n = tickets.draw(1); n < blocks * a_.k_heads * count_; n = tickets.draw(1)) {
        const Split& split = splits_[n / blocks / a_.k_heads];
        const int queries = split.tokens.size();
        const int keys = split.keys.size();
        const int first_row = static_cast<int>(n % blocks) * block_rows;
        const Block block{
            {split.tokens.begin, queries, split.keys.begin, keys, -queries, keys, 0, 0},
            split.batch,
            static_cast<int>(n / blocks % a_.k_heads),
            first_row,
            lesser(block_rows, queries * a_.group() - first_row)};
        if (block.rows <= 0) continue;
        call_.simd.forward(over_shared_keys(partial_call(split.results)), block, nullptr, layout,
                           scratch);
      }
    });
  }

  // Merges the pool into the totals; the last time, with the sinks into the call's outputs.
  void merge_splits(bool is_last) {
    const Attention to = is_last ? a_ : partial_call(start_ + memory_.totals);
    for_each_token([&](int token, int b, int q_token) {
      const float* parts[kMaxSplits + 1] = {start_ + memory_.totals + token * memory_.token_floats};
      int count = 1;
      for (int i = 0; i < count_; ++i) {
        if (!splits_[i].tokens.contains(token)) continue;
        parts[count++] = splits_[i].results + token * memory_.token_floats;
      }
      for (int head = 0; head < a_.q_heads; ++head) {
        merge_row(parts, count, to, b, is_last ? q_token : token, head);
      }
    });
    count_ = pooled_ = 0;
  }

  void merge_row(const float* const* parts, int count, const Attention& to, int b, int token,
                 int head) const {
    const int channels = a_.value_size;
    const auto row = [&](int part) { return parts[part] + head * memory_.row_floats; };
    const auto state = [&](int part) {
      return SoftmaxState{row(part)[channels], row(part)[channels + 1]};
    };
    SoftmaxState whole = to.sinks ? SoftmaxState::of_lse(to.sinks[head]) : SoftmaxState{};
    for (int part = 0; part < count; ++part) whole.add(state(part));

    alignas(64) float sums[kMaxHeadSize];
    std::fill_n(sums, round_up(channels, kMaxLanes), 0.0F);
    for (int part = 0; part < count; ++part) {
      const float share = whole.factor_for(state(part)) * static_cast<float>(state(part).row_sum);
      call_.simd.add_scaled(sums, row(part), channels, share);
    }
    call_.simd.write(row_of(to.out, b, token, head, channels), sums);
    if (to.lse.data != nullptr) number_of(to.lse, b, token, head) = whole.lse();
    if (to.row_max.data == nullptr) return;
    number_of(to.row_max, b, token, head) =
        whole.is_empty() ? -kInfinity : static_cast<float>(whole.row_max);
    number_of(to.row_sum, b, token, head) = static_cast<float>(whole.row_sum);
  }

  const Call& call_;
  const Attention& a_;
  const Cohort& cohort_;
  const Memory memory_;
  float* const start_;
  Split splits_[kMaxSplits];
  int count_ = 0;
  int pooled_ = 0;  // tokens
};

}  // namespace

bool may_share(const Attention& a) {
  const bool scores_differ = a.alibi || a.has_tables() || a.dropout || a.kept || a.indices;
  // A wide bundle fills its panels on its own.
  return a.shared_prefix && a.batch > 1 && !scores_differ && !is_quantised(a.q.type) &&
         !is_wide(a, a.group()) && a.group() <= kMaxBundleRows;
}

int64_t sharing_scratch(const Attention& a) { return forward_scratch(over_shared_keys(a)); }

int64_t sharing_memory(const Attention& a) { return Memory(a).floats; }

void run_sharing(const Call& call, float* memory) {
  for (Range rest{0, call.a.batch}; rest.size() > 0;) {
    const Cohort cohort(call, rest);
    if (cohort.shared_count() > 0) {
      CohortRun(call, cohort, memory).run();
    } else {
      run_decode(call, cohort.members(), cohort.size());
    }
  }
}

}  // namespace flashattn::cpu
