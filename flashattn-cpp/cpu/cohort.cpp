#include "cpu/cohort.h"

#include <algorithm>

namespace flashattn::cpu {
namespace {

// Fewer do not make up for moving the rows into the lanes, and for the merge.
constexpr int kLeastSharedKeys = 96;

// Whether the forward kernel takes the members through a key sooner than decoding each does. Its
// times were measured in those of a quad, with fp32 operands.
bool is_faster_together(const Attention& a, const Remainder* members, int count) {
  constexpr double kFetch = 1.5;
  constexpr double kVectorOfRows = 2.5;
  int rows = 0;
  int quads = 0;
  for (int i = 0; i < count; ++i) {
    const auto own = static_cast<int>(rows_of(a, members[i].sequence));
    rows += own;
    quads += ceil_div(own, kQuadRows);
  }
  return kFetch + kVectorOfRows * ceil_div(rows, kMaxLanes) <= quads;
}

// How many of a sequence's first keys all of its queries see.
int keys_to_share(const Attention& a, const Remainder& member) {
  const Sequence& s = member.sequence;
  const Range keys = TreeMask(a, member.batch, s).keys_of_all(s, {0, s.q_len});
  return keys.begin == 0 ? keys.size() : 0;
}

int count_common_keys(const Attention& a, const Remainder& one, const Remainder& other) {
  const int most = lesser(keys_to_share(a, one), keys_to_share(a, other));
  const int pages = ceil_div(most, a.pages.size);
  for (int i = 0; i < pages; ++i) {
    if (a.pages.table.at(one.batch, i) != a.pages.table.at(other.batch, i)) return i * a.pages.size;
  }
  return most;
}

}  // namespace

int Cohort::most_tokens(const Attention& a) {
  const int64_t tokens = a.cu_q ? a.q_tokens : int64_t{a.batch} * a.q_tokens;
  return static_cast<int>(lesser<int64_t>(tokens, kMaxRows / a.group()));
}

Cohort::Cohort(const Call& call, Range& rest) {
  const Attention& a = call.a;
  for (; rest.size() > 0; ++rest.begin) {
    const Remainder next{rest.begin, call.sequence(rest.begin), 0};
    const int queries = next.sequence.q_len;
    if (queries == 0 || !decodes(a, queries)) continue;
    if (size_ > 0 && tokens() + queries > most_tokens(a)) break;
    common_keys_[size_] = size_ > 0 ? count_common_keys(a, members_[size_ - 1], next) : 0;
    first_token_[size_ + 1] = tokens() + queries;
    members_[size_++] = next;
  }
  if (size_ > 0) find_shared(a, {0, size_}, 0);
}

// The members' keys before `first_key` are shared already.
void Cohort::find_shared(const Attention& a, Range members, int first_key) {
  if (members.size() == 1) {
    members_[members.begin].first_key = first_key;
    return;
  }
  const int common =
      *std::min_element(common_keys_ + members.begin + 1, common_keys_ + members.end);
  if (common - first_key >= kLeastSharedKeys &&
      is_faster_together(a, members_ + members.begin, members.size())) {
    shared_[shared_count_++] = {members_[members.begin].batch,
                                {first_token_[members.begin], first_token_[members.end]},
                                {first_key, common}};
    first_key = common;
  }
  // Each run of members that has more in common goes on by itself.
  for (int begin = members.begin, end = begin + 1; end <= members.end; ++end) {
    if (end < members.end && common_keys_[end] > common) continue;
    find_shared(a, {begin, end}, first_key);
    begin = end;
  }
}

}  // namespace flashattn::cpu
