#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "common/backward_tiling.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

// A random call that is dense, dense with k_len, or ragged, and the memory that it points to.
struct Batch {
  explicit Batch(Random& random)
      : a(random_call(random, random.between(1, 40), random.between(1, 40))) {
    a.batch = random.between(1, 5);
    a.k_heads = random.between(1, 3);
    a.q_heads = a.k_heads * random.between(1, 6);
    const bool is_ragged = random.one_in(2);
    for (int b = 0; b < a.batch; ++b) {
      k_len.push_back(random.one_in(5) ? 0 : random.between(0, a.k_tokens));
      cu_k.push_back(cu_k.back() + k_len.back());
      cu_q.push_back(cu_q.back() + (random.one_in(5) ? 0 : random.between(0, a.q_tokens)));
    }
    if (is_ragged) {
      a.cu_q = {cu_q.data(), 1};
      a.cu_k = {cu_k.data(), 1};
      a.q_tokens = cu_q.back();
      a.k_tokens = cu_k.back();
    } else if (random.one_in(2)) {
      a.k_len = {k_len.data(), 1};
    }
    for (int b = 0; b < a.batch; ++b) sequences.push_back(read_sequence(a, b));
  }

  Sequence* checked() { return a.has_lengths() ? sequences.data() : nullptr; }

  // For each sequence and for the end, how many pieces come before it.
  std::vector<int> count_pieces(int Sequence::* length, int size) const {
    std::vector<int> before{0};
    for (const Sequence& s : sequences) before.push_back(before.back() + ceil_div(s.*length, size));
    return before;
  }

  Attention a;
  std::vector<int32_t> cu_q{0}, cu_k{0}, k_len;
  std::vector<Sequence> sequences;
};

FA_PROPERTY("order_tiles is a bijection", 2000) {
  const int heads = random.between(1, 70);
  const int tiles = random.between(1, 20);
  const auto section_tiles = static_cast<int>(random.of_any_size(9));
  const auto cached_tiles = static_cast<int>(random.of_any_size(9));
  // Each head's tiles come from the last to the first.
  std::vector<int> left(heads, tiles);
  for (int position = 0; position < heads * tiles; ++position) {
    const TileId id = order_tiles(position, heads, tiles, section_tiles, cached_tiles);
    REQUIRE((id.index >= 0 && id.index == --left.at(id.head)));
  }
}

FA_PROPERTY("Tiling is a bijection", 2000) {
  Batch batch(random);
  const Attention& a = batch.a;
  Tiling tiling{};
  tiling.rows = random.between(3, 20);
  tiling.section_tiles = random.between(1, 30);
  tiling.cached_tiles = random.between(0, 30);
  tiling.heads_outer = random.one_in(2);
  std::vector<int> before = batch.count_pieces(&Sequence::q_len, tiling.rows);
  tiling.sequences = batch.checked();
  tiling.tiles_before = a.has_lengths() ? before.data() : nullptr;

  REQUIRE(tiling.count(a) == before.back() * a.q_heads);
  REQUIRE(tiling.most_per_head(a) >= before.back());
  std::set<std::array<int, 3>> found;
  for (int position = 0; position < tiling.count(a); ++position) {
    const TileId id = tiling.locate(a, position);
    REQUIRE((0 <= id.head && id.head < a.q_heads));
    REQUIRE((0 <= id.index && id.index * tiling.rows < batch.sequences.at(id.batch).q_len));
    REQUIRE(found.insert({id.batch, id.head, id.index}).second);
  }
}

void check_job(const Attention& a, const BackwardTiling& tiling, const KeyJob& job) {
  const int b = job.batch;
  const int heads = a.group() * tiling.slices / tiling.parts;
  REQUIRE((0 <= b && b < a.batch && 0 <= job.key_head && job.key_head < a.k_heads));
  REQUIRE((0 <= job.part && job.part < tiling.parts));
  REQUIRE((0 <= job.tile && job.first_tile + job.tile < tiling.tiles.first(b + 1)));
  REQUIRE(job.heads.begin == job.key_head * a.group() + job.part / tiling.slices * heads);
  REQUIRE(job.heads.size() == heads);
  const int blocks = tiling.blocks.first(b + 1) - job.first_block;
  REQUIRE((job.blocks.size() == 0 || (job.blocks.begin >= 0 && job.blocks.end <= blocks)));
}

// The slices of a tile take each block that sees it once, and no other.
void check_slices(const BackwardTiling& tiling, const std::vector<KeyJob>& slices) {
  const KeyJob& first = slices.at(0);
  for (int block = 0; first.first_block + block < tiling.blocks.first(first.batch + 1); ++block) {
    const auto takers = std::count_if(slices.begin(), slices.end(), [&](const KeyJob& job) {
      return job.blocks.contains(block);
    });
    REQUIRE(takers == (tiling.tiles_of(first.sequence, block).contains(first.tile) ? 1 : 0));
  }
}

FA_PROPERTY("backward's jobs are distinct, and wait only for earlier ones", 5000) {
  Batch batch(random);
  const Attention& a = batch.a;
  BackwardTiling tiling{};
  const int width = random.between(3, 20);
  const int height = random.between(3, 20);
  std::vector<int> tiles_before = batch.count_pieces(&Sequence::k_len, width);
  std::vector<int> blocks_before = batch.count_pieces(&Sequence::q_len, height);
  tiling.tiles = {width, ceil_div(a.k_tokens, width), a.cu_k ? tiles_before.data() : nullptr, 0};
  tiling.blocks = {height, ceil_div(a.q_tokens, height), a.cu_q ? blocks_before.data() : nullptr,
                   0};
  tiling.sequences = batch.checked();
  do {
    tiling.parts = random.between(1, a.group());
  } while (a.group() % tiling.parts != 0);
  tiling.section_tiles = random.between(1, 30);
  tiling.ordered = random.one_in(2);
  tiling.slices = tiling.ordered ? 1 : random.between(1, 5);
  tiling.parts *= tiling.slices;

  std::map<std::array<int, 3>, std::vector<KeyJob>> sliced;
  std::set<std::array<int, 4>> started;
  for (int position = 0; position < tiling.jobs(a); ++position) {
    const KeyJob job = tiling.locate(a, position);
    check_job(a, tiling, job);
    REQUIRE(started.insert({job.batch, job.key_head, job.part, job.tile}).second);
    sliced[{job.batch, job.heads.begin, job.tile}].push_back(job);
    if (!tiling.ordered) continue;
    const bool is_last_tile = job.first_tile + job.tile + 1 == tiling.tiles.first(job.batch + 1);
    REQUIRE(
        (is_last_tile || started.count({job.batch, job.key_head, job.part, job.tile + 1}) == 1));
    REQUIRE(
        (job.part == 0 || started.count({job.batch, job.key_head, job.part - 1, job.tile}) == 1));
  }
  for (const auto& [tile, slices] : sliced) check_slices(tiling, slices);
}

}  // namespace
}  // namespace flashattn::test
