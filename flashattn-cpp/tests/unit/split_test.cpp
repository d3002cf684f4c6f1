#include "common/split.h"

#include <set>

#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

constexpr int kRows = 16;

Split random_split(Random& random, int k_heads) {
  const int group = random.between(1, 40);
  const int head_parts = ceil_div(group, kRows);
  const int tile_heads = lesser(group, kRows);
  return {Split::kEven,
          {1, kMaxTokens},
          1,
          group,
          head_parts,
          k_heads * head_parts,
          kRows / tile_heads,
          tile_heads,
          16 << random.between(0, 2),
          kRows / tile_heads,
          0,
          kMaxTokens};
}

FA_PROPERTY("tiles and columns hold each row once", 300) {
  const int k_heads = random.between(1, 3);
  const Split split = random_split(random, k_heads);
  Sequence s = read_sequence(random_call(random, random.between(1, 40), 10), 0);
  s.q_start = random.between(0, 100);
  std::set<std::pair<int, int>> found;
  for (int tile = 0; tile < split.cost(s).tiles; ++tile) {
    for (int column = 0; column < split.columns; ++column) {
      const TileRows rows = split.rows(0, s, tile, column);
      REQUIRE((0 < rows.count && rows.count <= kRows));
      for (int row = 0; row < rows.count; ++row) {
        REQUIRE(split.queries(s, tile).contains(rows.token(row) - s.q_start));
        REQUIRE(rows.head(row) / split.group == split.key_head(column));
        REQUIRE(found.insert({rows.token(row), rows.head(row)}).second);
      }
    }
  }
  REQUIRE(static_cast<int>(found.size()) == s.q_len * k_heads * split.group);
}

FA_PROPERTY("columns with token parts hold each row once", 300) {
  const int most_rows = 16 << random.between(0, 2);
  const int token_parts = random.between(1, 4);
  Split split = random_split(random, 1);
  split.group = random.between(1, 150);
  split.head_parts = ceil_div(split.group, most_rows);
  split.columns = split.head_parts * token_parts;
  split.tile_heads = lesser(split.group, most_rows);
  split.column_tokens = most_rows / split.tile_heads;
  split.tile_tokens = split.column_tokens * token_parts;

  Sequence s = read_sequence(random_call(random, random.between(1, 40), 10), 0);
  s.q_start = random.between(0, 100);
  std::set<std::pair<int, int>> found;
  for (int tile = 0; tile < split.cost(s).tiles; ++tile) {
    for (int column = 0; column < split.columns; ++column) {
      const TileRows rows = split.own_rows(0, s, tile, column);
      REQUIRE((0 <= rows.count && rows.count <= most_rows));
      for (int row = 0; row < rows.count; ++row) {
        REQUIRE(split.queries(s, tile).contains(rows.token(row) - s.q_start));
        REQUIRE((0 <= rows.head(row) && rows.head(row) < split.group));
        REQUIRE(found.insert({rows.token(row), rows.head(row)}).second);
      }
    }
  }
  REQUIRE(static_cast<int>(found.size()) == s.q_len * split.group);
}

FA_PROPERTY("steps hold each visible key once", 5000) {
  Split split = random_split(random, 1);
  const Attention a = random_call(random, random.between(1, 20), random.between(1, 300));
  split.most_tile_keys = Split::most_keys_of_tile(a, split.tile_tokens, a.q_tokens);
  const Sequence s = read_sequence(a, 0);
  const Cost cost = split.cost(s);
  for (int tile = 0; tile < cost.tiles; ++tile) {
    const int cut = random.between(0, cost.steps);
    const Range first = split.keys(s, tile, {0, cut});
    const Range second = split.keys(s, tile, {cut, cost.steps});
    const Range spare = split.keys(s, tile, {cost.steps - Cost::kSpareSteps, cost.steps});
    REQUIRE(spare.size() == 0);
    const Range queries = split.queries(s, tile);
    for (int key = 0; key < s.k_len; ++key) {
      bool is_seen = false;
      for (int query = queries.begin; query < queries.end; ++query) is_seen |= sees(a, query, key);
      REQUIRE(first.contains(key) + second.contains(key) == (is_seen ? 1 : 0));
    }
  }
}

}  // namespace
}  // namespace flashattn::test
