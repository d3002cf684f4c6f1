#include "core/blocks.h"

#include <cinttypes>

namespace flashattn {
namespace {

int checked_block_q(int64_t block_q) {
  FA_REQUIRE(block_q == 1 || (block_q > 0 && block_q % 16 == 0 && block_q <= kMaxTokens),
             "block_q is %" PRId64 "; expected 1, or a multiple of 16 from 16 to %d", block_q,
             kMaxTokens);
  return static_cast<int>(block_q);
}

// Checks the heads, and returns how many query heads share a row.
int count_sharing_heads(const Tensor& t, const Attention& a) {
  const int64_t heads = t.size(1);
  FA_REQUIRE(heads == 1 || heads == a.k_heads || heads == a.q_heads,
             "%s has shape %s, so it has %" PRId64 " heads; expected 1, k's %d or q's %d", t.name(),
             t.shape_text().c_str(), heads, a.k_heads, a.q_heads);
  return a.q_heads / static_cast<int>(heads);
}

void require_blocks(const Tensor& t, int axis, const char* what, int tokens, int block_tokens) {
  const int blocks = ceil_div(tokens, block_tokens);
  FA_REQUIRE(
      t.size(axis) == blocks,
      "%s has shape %s, so it has %" PRId64 " blocks of %s; expected %d, for %d %s in blocks of %d",
      t.name(), t.shape_text().c_str(), t.size(axis), what, blocks, tokens, what, block_tokens);
}

void read_padded_rows(const AttentionInputs& in, const Tensor& t, Attention& a) {
  KeptBlocks& kept = a.kept;
  t.require_rank(4, t.type() == Type::kBool ? "[batch, heads, blocks of queries, blocks of keys]"
                    : a.cu_q ? "[batch, heads, blocks of queries, entries], or 3 for packed lists"
                             : "[batch, heads, blocks of queries, entries]");
  FA_REQUIRE(t.size(0) == 1 || t.size(0) == a.batch,
             "%s has shape %s; expected a batch of %d sequences, or 1", t.name(),
             t.shape_text().c_str(), a.batch);
  kept.row_count = bounded(t, 2, "number of blocks of queries", 0, kMaxTokens);
  kept.rows = {t.data(), t.type(), t.stride(0), t.stride(2), t.stride(1), t.stride(3)};
  // Kernels compare the lengths that are on the device with the extents.
  if (!in.cu_q && !in.q_len) require_blocks(t, 2, "queries", a.q_tokens, kept.queries);
  limit_to_blocks(a.most_queries, kept.row_count, kept.queries);
}

// Packed rows have room for any offsets.
void read_packed_rows(const Tensor& t, Attention& a) {
  KeptBlocks& kept = a.kept;
  const int spare = kept.queries > 1 ? 1 : 0;
  const int whole = a.q_tokens / kept.queries;
  FA_REQUIRE(
      t.size(0) == whole + spare * a.batch,
      "%s has shape %s; expected %d packed rows, for %d sequences with %d queries in all, in "
      "blocks of %d",
      t.name(), t.shape_text().c_str(), whole + spare * a.batch, a.batch, a.q_tokens,
      static_cast<int>(kept.queries));
  kept.row_count = whole + spare;
  kept.rows = {t.data(), t.type(), spare * t.stride(0), t.stride(0), t.stride(1), t.stride(2)};
  kept.starts = a.cu_q;
}

}  // namespace

int checked_block_k(int64_t block_k) {
  FA_REQUIRE(block_k > 0 && block_k % 64 == 0 && block_k <= kMaxTokens,
             "block_k is %" PRId64 "; expected a multiple of 64 from 64 to %d", block_k,
             kMaxTokens);
  return static_cast<int>(block_k);
}

void limit_to_blocks(int& most_tokens, int blocks, int block_tokens) {
  most_tokens = static_cast<int>(lesser<int64_t>(most_tokens, int64_t{blocks} * block_tokens));
}

void read_kept_blocks(const AttentionInputs& in, const flashattn_attention_args& args,
                      const Options& options, Device device, Attention& a) {
  FA_REQUIRE(!in.block_mask || !in.block_lists,
             "block_mask and block_lists are both set; expected one of them at most");
  const bool are_lists = static_cast<bool>(in.block_lists);
  const Tensor& t = are_lists ? in.block_lists : in.block_mask;
  if (!options.has(FLASHATTN_BLOCKS)) {
    FA_REQUIRE(!t, "%s is set, but block_q and block_k are not; expected the size of its blocks",
               t.name());
    return;
  }
  FA_REQUIRE(t, "block_q and block_k are set; expected block_mask or block_lists with them");

  KeptBlocks& kept = a.kept;
  kept.queries = checked_block_q(args.block_q);
  kept.keys = checked_block_k(args.block_k);
  t.require_on(device);
  t.require_type(are_lists ? Type::kInt32 : Type::kBool);
  if (are_lists && a.cu_q && t.rank() == 3) {
    read_packed_rows(t, a);
  } else {
    read_padded_rows(in, t, a);
  }
  kept.heads = count_sharing_heads(t, a);
  kept.entries =
      bounded(t, -1, are_lists ? "number of entries" : "number of blocks of keys", 0, kMaxTokens);
  kept.present = true;
  if (are_lists) return;
  if (!in.cache.has_lengths()) require_blocks(t, 3, "keys", a.k_tokens, kept.keys);
  limit_to_blocks(a.most_keys, kept.entries, kept.keys);
}

}  // namespace flashattn
