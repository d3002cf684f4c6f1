// Divides the new tokens of an append among threads.
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/processor.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// One task: some tens of microseconds, enough to be worth waking a thread.
constexpr int64_t kTaskChannels = 1 << 17;

Addition measured_addition(const Append& a, int b) {
  Addition addition = read_addition(a, b);
  if (a.parents) addition.trunk = addition.tree(a).measure_trunk(addition.tokens.size());
  return addition;
}

// A sequence's new tokens; none if it has a fault.
Addition checked_addition(const Append& a, int b) {
  Addition addition = measured_addition(a, b);
  if (!check_addition(a, addition)) addition.tokens = {0, 0};
  return addition;
}

// Looks for NaN and infinity.
void scan_tokens(const Append& a, const Kernels& simd) {
  const int64_t step = ceil_div(kTaskChannels, int64_t{a.k_heads} * a.k.channels);
  const int64_t tokens = a.all_tokens();
  Tickets tickets;
  run_together(static_cast<int>(clamped<int64_t>(tokens / step, 1, threads())), [&](int /*seat*/) {
    for (int64_t first = tickets.draw(step); first < tokens; first = tickets.draw(step)) {
      for (int64_t i = first; i < lesser(first + step, tokens); ++i) {
        a.token_faults[i] =
            simd.scan_token(a, static_cast<int>(i / a.tokens), static_cast<int>(i % a.tokens));
      }
    }
  });
}

}  // namespace

void append(const Queue& /*queue*/, const Append& a) {
  const Kernels& simd = kernels();
  if (a.token_faults != nullptr) scan_tokens(a, simd);
  int64_t tokens = 0;
  bool all_valid = true;
  for (int b = 0; b < a.batch; ++b) {
    const Addition addition = measured_addition(a, b);
    const bool valid = check_addition(a, addition);
    const int added = valid ? addition.tokens.size() : 0;
    if (a.new_k_len) a.new_k_len[b] = addition.length + added;
    tokens += added;
    all_valid &= valid;
  }

  // Valid tokens are numbered across all sequences, and claimed a task at a time.
  const int64_t step = ceil_div(kTaskChannels, int64_t{rows_per_token(a)} * a.k.channels);
  Tickets tickets;
  run_together(static_cast<int>(clamped<int64_t>(tokens / step, 1, threads())), [&](int /*seat*/) {
    Addition addition{-1, {0, 0}, 0};
    int64_t end = 0;  // one past the number of the addition's last token
    for (int64_t first = tickets.draw(step); first < tokens; first = tickets.draw(step)) {
      const int64_t last = lesser(first + step, tokens);
      while (first < last) {
        while (end <= first) {
          const int b = addition.b + 1;
          if (b == a.batch) return;
          addition = all_valid ? measured_addition(a, b) : checked_addition(a, b);
          end += addition.tokens.size();
        }
        const int begin = addition.tokens.end - static_cast<int>(end - first);
        const auto count = static_cast<int>(lesser(last, end) - first);
        simd.append(a, addition, {begin, begin + count});
        first += count;
      }
    }
  });
}

}  // namespace flashattn::cpu
