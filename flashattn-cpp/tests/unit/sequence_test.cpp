#include "tests/unit/check.h"

namespace flashattn::test {

Attention random_call(Random& random, int q_len, int k_len) {
  static Faults faults;
  Attention a{};
  a.faults = &faults;
  a.batch = a.q_heads = a.k_heads = 1;
  a.q_tokens = q_len;
  a.k_tokens = k_len;
  a.most_queries = a.most_keys = kMaxTokens;
  const int64_t span = int64_t{q_len} + k_len + 2;
  const auto near = [&](int64_t x) { return x + random.between(-span, span); };

  if (random.one_in(2)) {
    a.chunk = random.one_in(2) ? random.of_any_size(31) : random.between<int64_t>(1, span / 2);
  }
  const int64_t far = random.of_any_size(40);
  const int64_t diagonals[] = {0, 0, 0, far, -far, a.chunk, int64_t{1} << 31, int64_t{1} << 32};
  a.has_diagonal = !random.one_in(4);
  a.diagonal = clamped(near(diagonals[random.between(0, 7)]), -kMaxDiagonal, kMaxDiagonal);
  const auto window = [&](int64_t reach) {
    const int64_t windows[] = {kUnbounded, kUnbounded, 0, near(0), near(reach)};
    return greater<int64_t>(windows[random.between(0, 4)], 0);
  };
  a.window_left = window(a.diagonal);
  a.window_right = window(-a.diagonal);
  return a;
}

bool sees(const Attention& a, int query, int key) {
  const int64_t p = query + (a.has_diagonal ? a.diagonal : a.k_tokens - a.q_tokens);
  const bool shares_chunk = a.chunk == 0 || (p >= 0 && p / a.chunk == key / a.chunk);
  return p - a.window_left <= key && key <= p + a.window_right && shares_chunk;
}

namespace {

Range random_part(Random& random, int length) {
  const int begin = random.between(0, length - 1);
  return {begin, random.between(begin + 1, length)};
}

bool lies_within(Range range, int length) {
  return 0 <= lesser(range.begin, range.end) && greater(range.begin, range.end) <= length;
}

// Checks one direction. `of`, `of_any` and `of_all` lead from `from` things to `to` others.
template <class Sees>
void check_ranges(Random& random, const Sequence& s, int from, int to, const Sees& is_seen,
                  Range (Sequence::*of)(int) const, Range (Sequence::*of_any)(Range) const,
                  Range (Sequence::*of_all)(Range) const) {
  Range before{0, 0};
  for (int i = 0; i < from; ++i) {
    const Range range = (s.*of)(i);
    REQUIRE((lies_within(range, to) && range.begin >= before.begin && range.end >= before.end));
    for (int j = 0; j < to; ++j) REQUIRE(range.contains(j) == is_seen(i, j));
    before = range;
  }
  const Range part = random_part(random, from);
  for (int j = 0; j < to; ++j) {
    int count = 0;
    for (int i = part.begin; i < part.end; ++i) count += is_seen(i, j);
    REQUIRE((s.*of_any)(part).contains(j) == (count > 0));
    REQUIRE((s.*of_all)(part).contains(j) == (count == part.size()));
  }
}

FA_PROPERTY("ranges match the definition", 20000) {
  const Attention a = random_call(random, random.between(1, 24), random.between(1, 24));
  const Sequence s = read_sequence(a, 0);
  check_ranges(
      random, s, s.q_len, s.k_len, [&](int query, int key) { return sees(a, query, key); },
      &Sequence::keys_of, &Sequence::keys_of_any, &Sequence::keys_of_all);
  check_ranges(
      random, s, s.k_len, s.q_len, [&](int key, int query) { return sees(a, query, key); },
      &Sequence::queries_of, &Sequence::queries_of_any, &Sequence::queries_of_all);
}

int random_length(Random& random) {
  return random.one_in(4) ? kMaxTokens
                          : static_cast<int>(lesser<int64_t>(random.of_any_size(30), kMaxTokens));
}

// Too long to try every pair, so this tries both sides of each end.
FA_PROPERTY("ranges of long sequences end where they should", 20000) {
  const Attention a = random_call(random, random_length(random), random_length(random));
  const Sequence s = read_sequence(a, 0);
  const auto edges_of = [&](Range range, int length) {
    std::vector<int> edges{range.begin - 1, range.begin, range.end - 1, range.end, 0, length};
    for (int& edge : edges) edge = clamped(edge, 0, length - 1);
    return edges;
  };
  for (const int query : edges_of(random_part(random, s.q_len), s.q_len)) {
    for (const int key : edges_of(s.keys_of(query), s.k_len)) {
      REQUIRE(s.keys_of(query).contains(key) == sees(a, query, key));
      for (const int other : edges_of(s.queries_of(key), s.q_len)) {
        REQUIRE(s.queries_of(key).contains(other) == sees(a, other, key));
      }
    }
  }
}

bool meet(Range a, Range b) { return greater(a.begin, b.begin) < lesser(a.end, b.end); }

// In backward a block waits for each tile that it expects, so a disagreement would be a hang.
FA_PROPERTY("blocks and tiles agree", 40000) {
  const bool is_long = random.one_in(4);
  const auto length = [&] { return is_long ? random_length(random) : random.between(1, 60); };
  const Sequence s = read_sequence(random_call(random, length(), length()), 0);
  const int height = random.between(ceil_div(s.q_len, 30), s.q_len / 3 + 1);
  const int width = random.between(ceil_div(s.k_len, 30), s.k_len / 3 + 1);
  for (int query = 0; query < s.q_len; query += height) {
    for (int key = 0; key < s.k_len; key += width) {
      const Range block{query, lesser(query + height, s.q_len)};
      const Range tile{key, lesser(key + width, s.k_len)};
      REQUIRE(meet(block, s.queries_of_any(tile)) == meet(tile, s.keys_of_any(block)));
    }
  }
}

FA_PROPERTY("bad lengths raise their fault and leave no keys", 2000) {
  Attention a = random_call(random, 20, 20);
  const int32_t cu_q[] = {random.between(-1, 8), random.between(4, 22)};
  const int32_t k_len = random.between(-2, 22);
  Faults faults{};
  a.faults = &faults;
  a.cu_q = {cu_q, 1};
  a.k_len = {&k_len, 1};
  a.most_queries = random.between(10, 20);
  a.most_keys = random.between(10, 20);
  const Sequence s = read_sequence(a, 0);

  const bool bad_q = cu_q[0] < 0 || cu_q[1] < cu_q[0] || cu_q[1] > 20;
  const bool bad_k = k_len < 0 || k_len > 20;
  const bool too_long = s.q_len > a.most_queries || (!bad_k && k_len > a.most_keys);
  const auto raised = [&](Fault fault) { return faults.sequence[static_cast<int>(fault)] == 1; };
  REQUIRE((raised(Fault::kCuQ) == bad_q && raised(Fault::kKLen) == bad_k));
  REQUIRE(raised(Fault::kTooLong) == too_long);
  REQUIRE(s.q_len == (bad_q ? 0 : cu_q[1] - cu_q[0]));
  REQUIRE(s.k_len == (bad_k || too_long ? 0 : k_len));
}

}  // namespace
}  // namespace flashattn::test
