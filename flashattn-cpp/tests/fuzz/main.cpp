// Fuzzes the C ABI on the CPU back end. scripts/fuzz builds it with the sanitisers.
//
//   flashattn_fuzz SECONDS SEED    makes the calls with the seeds SEED, SEED + 1, ...
//
// With 0 seconds it makes only the first, and prints its arguments.
#include <unistd.h>

#include <array>
#include <chrono>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "tests/fuzz/operations.h"

namespace fuzz = flashattn::fuzz;

namespace {

// A call that takes longer counts as a hang.
constexpr unsigned kPatienceSeconds = 120;

struct Operation {
  const char* name;
  fuzz::Outcome (*make)(fuzz::Call&);
  int weight;
};

constexpr Operation kOperations[] = {{"attention", fuzz::attention, 10},
                                     {"backward", fuzz::backward, 3},
                                     {"select", fuzz::select, 2},
                                     {"append", fuzz::append, 3},
                                     {"summarize", fuzz::summarize, 1},
                                     {"quantize", fuzz::quantize, 1},
                                     {"softmax", fuzz::softmax, 1},
                                     {"softmax_extend", fuzz::softmax_extend, 1},
                                     {"softmax_matmul", fuzz::softmax_matmul, 1},
                                     {"merge", fuzz::merge, 1},
                                     {"copy", fuzz::copy, 1}};

using Counts = std::array<uint64_t, static_cast<int>(fuzz::Outcome::kCount)>;

// Says which call is under way.
char last_words[160];

extern "C" void say_last_words(int /*signal*/) {
  _exit(write(STDERR_FILENO, last_words, strlen(last_words)) < 0 ? 2 : 1);
}

size_t draw_operation(fuzz::Dice& dice) {
  for (;;) {
    const auto n = static_cast<size_t>(dice.between(0, std::size(kOperations) - 1));
    if (dice.between(1, kOperations[0].weight) <= kOperations[n].weight) return n;
  }
}

// Of those that this processor has.
std::vector<const char*> instruction_sets() {
  std::vector<const char*> sets;
  for (const char* name : {"portable", "neon", "avx2", "avx512", "avx512-bf16", "amx"}) {
    if (flashattn_cpu_set_instruction_set(name, nullptr) == FLASHATTN_OK) sets.push_back(name);
  }
  return sets;
}

void print_counts(const char* name, const Counts& counts) {
  uint64_t calls = 0;
  for (const uint64_t count : counts) calls += count;
  std::printf("%-15s%10" PRIu64, name, calls);
  for (const uint64_t count : counts) {
    std::printf("%12.1f%%", calls == 0 ? 0 : 100.0 * count / calls);
  }
  std::printf("\n");
}

void report(const std::vector<Counts>& by_operation) {
  std::printf("%-15s%10s%13s%13s%13s%13s\n", "", "calls", "ran", "bad data", "refused",
              "only planned");
  Counts all{};
  for (size_t n = 0; n < by_operation.size(); ++n) {
    print_counts(kOperations[n].name, by_operation[n]);
    for (size_t kind = 0; kind < all.size(); ++kind) all[kind] += by_operation[n][kind];
  }
  print_counts("all", all);
}

bool parse(const char* text, uint64_t& number) {
  char* end = nullptr;
  number = std::strtoull(text, &end, 10);
  return '0' <= *text && *text <= '9' && *end == 0;
}

}  // namespace

int main(int argc, char** argv) {
  uint64_t seconds = 0;
  uint64_t seed = 0;
  if (argc != 3 || !parse(argv[1], seconds) || !parse(argv[2], seed)) {
    (void)std::fprintf(stderr, "Usage: flashattn_fuzz SECONDS SEED\n");
    return 2;
  }
  (void)std::signal(SIGABRT, say_last_words);
  (void)std::signal(SIGALRM, say_last_words);
  flashattn_stream* stream = nullptr;
  if (flashattn_stream_create(FLASHATTN_BACKEND_CPU, 0, &stream, nullptr) != FLASHATTN_OK) return 2;

  const std::vector<const char*> sets = instruction_sets();
  std::vector<Counts> counts(std::size(kOperations));
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  do {
    fuzz::Call call(seed, stream, seconds == 0);
    const size_t n = draw_operation(call.dice);
    const char* set = call.dice.among(sets);
    const int threads = call.dice.pick({1, 1, 2, 5});
    (void)std::snprintf(last_words, sizeof last_words,
                        "Failed or hung in %s (%s, %d threads). Repeat it: scripts/fuzz abi 0 "
                        "%" PRIu64 "\n",
                        kOperations[n].name, set, threads, seed++);
    flashattn_cpu_set_instruction_set(set, nullptr);
    flashattn_cpu_set_threads(threads, nullptr);
    alarm(kPatienceSeconds);
    ++counts[n][static_cast<int>(kOperations[n].make(call))];
  } while (std::chrono::steady_clock::now() < end);

  report(counts);
  (void)std::snprintf(last_words, sizeof last_words, "Failed after the last call.\n");
  return flashattn_stream_destroy(stream, nullptr);
}
