// Finds, in the page table, the keys that neighbouring sequences have in common.
#pragma once

#include "cpu/schedule.h"

namespace flashattn::cpu {

// Keys that lie on the same pages for several sequences, and that all of their queries see.
struct SharedKeys {
  int batch;     // one of the sequences
  Range tokens;  // of the cohort
  Range keys;
};

// Neighbouring sequences that decode, as many as one block of the forward kernel has rows for. Its
// tokens are their queries, numbered from 0 without gaps.
class Cohort {
 public:
  static constexpr int kMaxRows = 256;  // of a key head

  static int most_tokens(const Attention& a);

  // Takes the next sequences from the front of `rest`.
  Cohort(const Call& call, Range& rest);

  int size() const { return size_; }
  // Each one's first_key follows the keys that it shares.
  const Remainder* members() const { return members_; }
  // Also for one past the last member.
  int first_token(int member) const { return first_token_[member]; }
  int tokens() const { return first_token_[size_]; }

  // Where prefixes nest, the shorter comes first, and the longer has only the further keys.
  int shared_count() const { return shared_count_; }
  const SharedKeys* shared() const { return shared_; }

 private:
  void find_shared(const Attention& a, Range members, int first_key);

  Remainder members_[kMaxRows];
  int first_token_[kMaxRows + 1] = {};
  int common_keys_[kMaxRows];  // of each member and the one before it
  int size_ = 0;
  SharedKeys shared_[kMaxRows];
  int shared_count_ = 0;
};

}  // namespace flashattn::cpu
