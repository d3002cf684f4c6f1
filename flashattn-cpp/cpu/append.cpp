// Shares the new tokens of an append between threads.
#include "cpu/backend.h"
#include "cpu/operations.h"
#include "cpu/thread_pool.h"

namespace flashattn::cpu {
namespace {

// So many channels take some tens of microseconds, which repays waking a thread.
constexpr int64_t kShareChannels = 1 << 14;

// A thread works on its row alone.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static float max(float x) { return x; }
};

// A sequence's addition, which has no tokens if it is left out.
Addition checked_addition(const Append& a, int b) {
  Addition addition = read_addition(a, b);
  if (!check_addition(a, addition)) addition.tokens = {0, 0};
  return addition;
}

// A token's few instructions for each channel are far cheaper than its append.
void scan_tokens(const Append& a) {
  const int64_t share = ceil_div(16 * kShareChannels, int64_t{a.k_heads} * a.k.channels);
  const int64_t tokens = a.all_tokens();
  Tickets tickets;
  run_together(static_cast<int>(clamped<int64_t>(tokens / share, 1, threads())), [&](int /*seat*/) {
    for (int64_t first = tickets.draw(share); first < tokens; first = tickets.draw(share)) {
      for (int64_t i = first; i < lesser(first + share, tokens); ++i) {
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

  // The tokens that are not left out are numbered through all sequences, and drawn in shares.
  const int64_t share = ceil_div(kShareChannels, int64_t{rows_per_token(a)} * a.k.channels);
  Tickets tickets;
  run_together(static_cast<int>(clamped<int64_t>(tokens / share, 1, threads())), [&](int /*seat*/) {
    Addition addition{-1, {0, 0}, 0};
    int64_t end = 0;  // the number that follows the addition's last token
    for (int64_t first = tickets.draw(share); first < tokens; first = tickets.draw(share)) {
      const int64_t last = lesser(first + share, tokens);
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
