// Divides the new tokens of an append among threads.
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// One task: some tens of microseconds, enough to be worth waking a thread.
constexpr int64_t kTaskChannels = 1 << 14;

// A Team of one thread.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static float max(float x) { return x; }
};

// A sequence's new tokens; none if it has a fault.
Addition checked_addition(const Append& a, int b) {
  Addition addition = read_addition(a, b);
  if (!check_addition(a, addition)) addition.tokens = {0, 0};
  return addition;
}

// Looks for NaN and infinity. That is far cheaper than appending, so its tasks are larger.
void scan_tokens(const Append& a) {
  const int64_t step = ceil_div(16 * kTaskChannels, int64_t{a.k_heads} * a.k.channels);
  const int64_t tokens = a.all_tokens();
  Tickets tickets;
  run_together(static_cast<int>(clamped<int64_t>(tokens / step, 1, threads())), [&](int /*seat*/) {
    for (int64_t first = tickets.draw(step); first < tokens; first = tickets.draw(step)) {
      for (int64_t i = first; i < lesser(first + step, tokens); ++i) {
        a.token_faults[i] =
            find_non_finite(a, static_cast<int>(i / a.tokens), static_cast<int>(i % a.tokens));
      }
    }
  });
}

void append_tokens(const Append& a, const Addition& addition, Range tokens) {
  for (int token = tokens.begin; token < tokens.end; ++token) {
    for (int row = 0; row < rows_per_token(a); ++row) {
      append_token_row(a, addition, token, row, Alone{});
    }
  }
}

}  // namespace

void append(const Queue& /*queue*/, const Append& a) {
  if (a.token_faults != nullptr) scan_tokens(a);
  int64_t tokens = 0;
  bool all_valid = true;
  for (int b = 0; b < a.batch; ++b) {
    const Addition addition = read_addition(a, b);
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
          addition = all_valid ? read_addition(a, b) : checked_addition(a, b);
          end += addition.tokens.size();
        }
        const int begin = addition.tokens.end - static_cast<int>(end - first);
        const auto count = static_cast<int>(lesser(last, end) - first);
        append_tokens(a, addition, {begin, begin + count});
        first += count;
      }
    }
  });
}

}  // namespace flashattn::cpu
