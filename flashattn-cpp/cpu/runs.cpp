#include "cpu/runs.h"

#include <algorithm>
#include <cstring>

#include "cpu/parallel.h"

namespace flashattn::cpu {
namespace {

// Neighbours with the same bits form a stretch. A row of more has no pattern worth finding.
constexpr int kMostStretches = 4 * kMaxRanges;

// Finds the runs of a row whose elements have the size of Bits.
template <class Bits>
class RowReader {
 public:
  RowReader(const Rows& table, int b, int query, int head)
      : elements_(table.row<const Bits>(b, query, head)),
        stride_(table.channel_stride),
        type_(table.type) {}

  TableRow read(Range keys) {
    for (int i = 0; i < kMostStretches && keys.size() > 0 && row_.high.are_exact; ++i) {
      const Range stretch = pop_first(keys);
      if (take(stretch)) row_.high.add(stretch);
    }
    // Only the ends of the rest are looked for.
    while (keys.size() > 0 && !is_high(keys.begin)) take(pop_first(keys));
    while (keys.size() > 0 && !is_high(keys.end - 1)) take(pop_last(keys));
    row_.high.add(keys);
    row_.high.are_exact &= keys.size() == 0;
    return row_;
  }

 private:
  // These two take a stretch off keys that are not empty.

  Range pop_first(Range& keys) const {
    const int begin = keys.begin;
    keys.begin += count_equal<1>(begin, keys.size());
    return {begin, keys.begin};
  }

  Range pop_last(Range& keys) const {
    const int end = keys.end;
    keys.end -= count_equal<-1>(end - 1, keys.size());
    return {keys.end, end};
  }

  float term_of(int key) const {
    if (type_ == Type::kBool) return elements_[key * stride_] != 0 ? 0 : -kInfinity;
    return load_float(elements_, type_, key * stride_);
  }

  bool is_high(int key) const { return !(term_of(key) < kLowBias); }

  // Notes what is special about a stretch, and returns whether it is high.
  bool take(Range stretch) {
    const float term = term_of(stretch.begin);
    if (is_high(stretch.begin)) {
      row_.high.are_exact &= term == 0;
      return true;
    }
    if (term != -kInfinity) row_.low = hull_of(row_.low, stretch);
    return false;
  }

  // How many of `most` elements, from `key` on in a direction, have its bits.
  template <int kDirection>
  int count_equal(int key, int most) const {
    if (stride_ == 0) return most;
    const Bits* const first = elements_ + key * stride_;
    constexpr int kWords = 8;
    constexpr int kAtOnce = kWords * sizeof(uint64_t) / sizeof(Bits);
    const uint64_t pattern = *first * (UINT64_MAX / static_cast<Bits>(UINT64_MAX));
    int count = 0;
    for (; stride_ == 1 && count + kAtOnce <= most; count += kAtOnce) {
      uint64_t words[kWords];
      std::memcpy(words, kDirection > 0 ? first + count : first - count - (kAtOnce - 1),
                  sizeof words);
      uint64_t differences = 0;
      for (const uint64_t word : words) differences |= word ^ pattern;
      if (differences != 0) break;
    }
    while (count < most && first[kDirection * (count * stride_)] == *first) ++count;
    return count;
  }

  const Bits* elements_;
  int64_t stride_;
  Type type_;
  TableRow row_{KeyRuns::of({0, 0}), {0, 0}};
};

TableRow read_row(const Rows& table, int b, int query, int head, Range keys) {
  if (table.type == Type::kBool) return RowReader<uint8_t>(table, b, query, head).read(keys);
  if (table.type == Type::kFp32) return RowReader<uint32_t>(table, b, query, head).read(keys);
  return RowReader<uint16_t>(table, b, query, head).read(keys);
}

KeyRuns union_of(const RangeRow& row) {
  Range sorted[kMaxRanges];
  for (int count = 0; count < row.count; ++count) {
    const Range next = row.at(count);
    int i = count;
    for (; i > 0 && sorted[i - 1].begin > next.begin; --i) sorted[i] = sorted[i - 1];
    sorted[i] = next;
  }
  KeyRuns runs = KeyRuns::of({0, 0});
  for (int i = 0; i < row.count; ++i) runs.add(sorted[i]);
  return runs;
}

KeyRuns intersection(const KeyRuns& x, const KeyRuns& y) {
  KeyRuns both{0, x.are_exact && y.are_exact, {}};
  for (int i = 0, j = 0; i < x.count && j < y.count;) {
    both.add(overlap(x.runs[i], y.runs[j]));
    ++(x.runs[i].end < y.runs[j].end ? i : j);
  }
  return both;
}

// The same in place. Most rows have one run, and copies of the struct would cost more than the
// rest.
FA_INLINE void narrow(KeyRuns& seen, const KeyRuns& other) {
  if (seen.count != 1 || other.count != 1) {
    seen = intersection(seen, other);
    return;
  }
  seen.runs[0] = overlap(seen.runs[0], other.runs[0]);
  seen.count = seen.runs[0].size() > 0 ? 1 : 0;
  seen.are_exact &= other.are_exact;
}

// A prepared row is the caller's memory, so it may hold any bits.
TableRow sound_copy(const TableRow& row) {
  const auto bounded = [](Range keys) { return overlap(keys, {0, kMaxTokens}); };
  const bool are_exact = *reinterpret_cast<const uint8_t*>(&row.high.are_exact) != 0;
  TableRow copy{{0, are_exact, {}}, {0, 0}};
  for (int i = 0; i < lesser(row.high.count, kMaxRanges); ++i) {
    if (const Range run = bounded(row.high.runs[i]); run.begin < run.end) copy.high.add(run);
  }
  if (const Range low = bounded(row.low); low.begin < low.end) copy.low = low;
  return copy;
}

// Whether one of the `seen` keys is sure to be high.
bool has_high_key(const KeyRuns& seen, const KeyRuns& high) {
  if (!seen.are_exact || high.count == 0) return false;
  const auto sees = [&](int key) {
    return std::any_of(seen.runs, seen.runs + seen.count,
                       [&](Range run) { return run.contains(key); });
  };
  return sees(high.hull().begin) || sees(high.hull().end - 1) ||
         (high.are_exact && intersection(seen, high).count > 0);
}

}  // namespace

// Sequences of different lengths have rows of their own, so that no result depends on the batch.
Tables::Index::Index(const Attention& a, const Rows& table)
    : by_batch(table.batch_stride != 0 || a.has_lengths()),
      by_query(table.token_stride != 0),
      heads(table.data == nullptr ? 0 : (table.head_stride != 0 ? a.q_heads : 1)) {
  const int64_t sequences = by_batch ? a.batch : 1;
  const bool is_packed = by_query && a.cu_q;
  sequence_rows = is_packed ? 0 : (by_query ? a.q_tokens : 1);
  rows = is_packed ? a.q_tokens : sequences * sequence_rows;
}

int64_t Tables::Index::of(int b, const Sequence& sequence, int head, int query) const {
  const int64_t row =
      (by_batch ? b * sequence_rows : 0) + (by_query ? sequence.q_start + query : 0);
  return row * heads + (heads > 1 ? head : 0);
}

uint64_t Tables::bytes_for(const Attention& a) {
  return round_up<uint64_t>((Index(a, a.mask).size() + Index(a, a.bias).size()) * sizeof(TableRow),
                            256);
}

Tables::Tables(const Attention& a, void* memory)
    : a_(a),
      mask_index_(a, a.mask),
      bias_index_(a, a.bias),
      mask_(static_cast<TableRow*>(memory)),
      bias_(mask_ + mask_index_.size()) {
  if (const auto* prepared = static_cast<const TableRow*>(a.survey.prepared)) {
    std::transform(prepared, prepared + mask_index_.size() + bias_index_.size(), mask_, sound_copy);
    return;
  }
  read(a.mask, mask_index_, mask_);
  read(a.bias, bias_index_, bias_);
}

void Tables::read(const Rows& table, const Index& index, TableRow* rows) const {
  constexpr int kRowsAtOnce = 64;
  const int sequences = index.by_batch ? a_.batch : 1;
  const int queries = index.by_query ? lesser(a_.q_tokens, a_.most_queries) : 1;
  if (index.size() == 0 || a_.batch == 0 || queries == 0) return;
  const int64_t parts = ceil_div(queries, kRowsAtOnce);
  const double work = 4.0 * lesser(queries, kRowsAtOnce) * (lesser(a_.k_tokens, a_.most_keys) + 64);
  parallel_for(sequences * parts * index.heads, work, {}, 0, [&](int64_t task, float* /*scratch*/) {
    const auto head = static_cast<int>(task % index.heads);
    const int first = static_cast<int>(task / index.heads % parts) * kRowsAtOnce;
    const auto b = static_cast<int>(task / index.heads / parts);
    const Sequence s = read_sequence(a_, b);
    if (s.k_len == 0) return;
    for (int query = first; query < lesser(first + kRowsAtOnce, lesser(queries, s.q_len));
         ++query) {
      const bool has_own_band = index.by_query && !a_.parents;
      rows[index.of(b, s, head, query)] = read_row(
          table, b, query, head, has_own_band ? s.keys_of(query) : s.keys_of_any({0, s.q_len}));
    }
  });
}

KeyRuns Tables::runs_of(int b, const Sequence& sequence, int head, int query, Range band) const {
  KeyRuns seen = KeyRuns::of(band);
  if (sequence.k_len == 0) return seen;
  if (a_.ranges) {
    const RangeRow row = a_.ranges.row(b, head, query);
    if (row.is_bad()) {
      a_.faults->raise(Fault::kRanges, b);
      seen.count = 0;
    } else if (row.count == 1) {
      narrow(seen, KeyRuns::of(row.at(0)));
    } else {
      narrow(seen, union_of(row));
    }
  }
  if (a_.mask.data != nullptr) narrow(seen, mask_[mask_index_.of(b, sequence, head, query)].high);
  if (a_.bias.data == nullptr) return seen;
  const auto& [high, low] = bias_[bias_index_.of(b, sequence, head, query)];
  // Blocks and trees may hide the high keys, and probs has a sign for each key that is not hidden.
  const bool may_drop_low = !a_.kept && !a_.parents && a_.probs.data == nullptr;
  if (overlap(low, band).size() == 0 || (may_drop_low && has_high_key(seen, high))) {
    narrow(seen, high);
  } else {
    narrow(seen, {1, false, {hull_of(high.hull(), low)}});
  }
  return seen;
}

Range Tables::span_of(int b, const Sequence& sequence, Range queries) const {
  const TreeMask tree(a_, b, sequence);
  const int most = tree.keys_of_any(sequence, queries).size();
  const int heads = a_.tables_differ_by_head() ? a_.q_heads : 1;
  Range span{0, 0};
  for (int query = queries.end - 1; query >= queries.begin && span.size() < most; --query) {
    const Range band = tree.keys_of(sequence, query);
    for (int head = 0; head < heads && span.size() < most; ++head) {
      span = hull_of(span, runs_of(b, sequence, head, query, band).hull());
    }
  }
  return span;
}

}  // namespace flashattn::cpu
