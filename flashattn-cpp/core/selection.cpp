#include "core/selection.h"

#include <cinttypes>

#include "core/blocks.h"
#include "core/sized.h"

namespace flashattn {
namespace {

Summaries read_summaries(const Tensor& t, const Tensor& k, int channels, int block_keys,
                         Device device) {
  t.require_on(device);
  t.require_type(Type::kFp32);
  auto shape = shape_ending_in(k, channels);
  shape[k.rank() - 3] = ceil_div<int64_t>(k.size(-3), block_keys);
  t.require_shape(k.rank(), shape.data(), "as k, in channels, but with blocks in place of tokens");
  return {t.rows(k.rank() == 4), block_keys};
}

CacheTensors keys_of(const flashattn_summarize_args& args) {
  flashattn_attention_args keys{};
  keys.k = args.k;
  keys.k_len = args.k_len;
  keys.page_table = args.page_table;
  keys.k_scale = args.k_scale;
  keys.k_zero = args.k_zero;
  return {keys, args.cu_k};
}

// A call without queries.
Attention read_keys(const flashattn_stream& stream, const CacheTensors& in) {
  refuse_mla656(in.k.stored, "summarize");
  const Cache cache = in.read(stream.device);
  Attention a{};
  assign_cache(cache, a);
  a.batch = cache.batch;
  a.q_heads = cache.heads;
  a.head_size = cache.k.channels;
  a.window_left = a.window_right = kUnbounded;
  a.most_queries = a.most_keys = kMaxTokens;
  a.dropout.gain = 1;
  a.faults = stream.queue.faults;
  return a;
}

Rows read_weights(const Tensor& t, const Attention& a, int block_keys, Device device) {
  if (!t) return {};
  t.require_on(device);
  t.require_type(Type::kFp32);
  const int64_t shape[] = {a.k_heads, block_keys, a.head_size};
  t.require_shape(3, shape, "for k's heads, block_k and k's head size");
  return {t.data(), t.type(), 0, t.stride(1), t.stride(0), t.stride(2)};
}

Summarize validate(const flashattn_stream& stream, const flashattn_summarize_args& args) {
  const Options options("summarize", args.options, 0);
  const int block_keys = checked_block_k(args.block_k);
  const CacheTensors cache = keys_of(args);
  const Tensor old_k_len("old_k_len", args.old_k_len);
  const Tensor weights("weights", args.weights);
  const Tensor summaries("summaries", args.summaries);

  Summarize s{};
  s.a = read_keys(stream, cache);
  FA_REQUIRE(!old_k_len || cache.k_len, "k_len is missing; expected it with old_k_len");
  check_vector(old_k_len, stream.device, Type::kInt32, s.a.batch, "a length for each sequence");
  s.old_k_len = old_k_len.vector<const int32_t>();
  s.weights = read_weights(weights, s.a, block_keys, stream.device);
  s.summaries.block_keys = block_keys;
  if (summaries) {
    s.summaries =
        read_summaries(summaries, cache.k.stored, s.a.head_size, block_keys, stream.device);
    summaries.require_writable({&old_k_len, &weights});
    cache.require_apart_from(summaries);
  }
  s.a.batch = sequences_to_visit(s.a);
  return s;
}

// Counts beyond `enough` all mean the same.
int read_count(const char* name, int64_t count, int least, int enough) {
  FA_REQUIRE(count >= least, "%s is %" PRId64 "; expected %d or more", name, count, least);
  return static_cast<int>(lesser<int64_t>(count, greater(enough, least)));
}

// The entries that a list needs for any choice.
int longest_list(const Select& s) {
  const Attention& a = s.a;
  const int queries = clamped<int>(a.q_tokens, 1, a.kept.queries);
  const int64_t chosen = int64_t{queries} * a.kept.heads * s.best_blocks + s.first_blocks +
                         s.newest_blocks + ceil_div(queries - 1, a.kept.keys);
  const int dense = ceil_div(greater(s.dense_below - 1, 0), a.kept.keys);
  return static_cast<int>(
      lesser<int64_t>(ceil_div(a.k_tokens, a.kept.keys), greater<int64_t>(dense, chosen)));
}

void check_lists(const AttentionInputs& in, Select& s) {
  const Tensor& lists = in.block_lists;
  Attention& a = s.a;
  FA_REQUIRE(a.kept.starts || lists.size(0) == a.batch,
             "block_lists has shape %s; expected a batch of %d sequences, as select writes it",
             lists.shape_text().c_str(), a.batch);
  const int needed = longest_list(s);
  if (a.kept.entries >= needed) return;
  FA_REQUIRE(in.cache.has_lengths(),
             "block_lists has shape %s; expected at least %d entries in a list, for any choice",
             lists.shape_text().c_str(), needed);
  limit_to_blocks(a.most_keys, a.kept.entries, a.kept.keys);
}

Select validate(const flashattn_stream& stream, const flashattn_select_args& args) {
  const Options options("select", args.options, 0);
  const flashattn_attention_args call = read_sized("attention", args.attention);
  const AttentionInputs in(call);
  in.q.require_floating();
  in.refuse_forward_tensors("select");
  FA_REQUIRE((call.options & FLASHATTN_CAUSAL) != 0,
             "causal is not set; expected it for select, which chooses among earlier blocks");
  FA_REQUIRE(in.block_lists, "block_lists is missing; expected it for select to write");
  FA_REQUIRE(0 <= args.best_blocks && args.best_blocks <= kMostBestBlocks,
             "best_blocks is %" PRId64 "; expected 0 to %d", args.best_blocks, kMostBestBlocks);

  Select s{};
  s.a = in.read(stream, call);
  const int blocks = ceil_div(s.a.k_tokens, s.a.kept.keys);
  s.best_blocks = static_cast<int>(args.best_blocks);
  s.first_blocks = read_count("first_blocks", args.first_blocks, 0, blocks);
  s.newest_blocks = read_count("newest_blocks", args.newest_blocks, 1, blocks);
  s.dense_below = read_count("dense_below", args.dense_below, 0, s.a.k_tokens + 1);
  check_lists(in, s);

  const Tensor summaries("summaries", args.summaries);
  s.summaries =
      read_summaries(summaries, in.cache.k.stored, s.a.head_size, s.a.kept.keys, stream.device);
  in.require_writable(in.block_lists, {&summaries});
  return s;
}

bool has_work(const Select& s) {
  return s.a.batch > 0 && s.a.kept.row_count > 0 && s.a.kept.entries > 0;
}

}  // namespace

flashattn_plan plan_summarize(flashattn_stream& stream, const flashattn_summarize_args& args) {
  if (validate(stream, args).a.batch == 0) return empty_plan("there are no keys");
  flashattn_plan plan{};
  add_kernel(plan, {FLASHATTN_KERNEL_SUMMARIZE});
  describe(plan, "summarize");
  return plan;
}

void run_summarize(flashattn_stream& stream, const flashattn_summarize_args& args,
                   Workspace /*workspace*/) {
  const Summarize s = validate(stream, args);
  FA_REQUIRE(args.summaries != nullptr, "summaries is missing");
  if (s.a.batch > 0) stream.backend.summarize(stream.queue, s);
}

flashattn_plan plan_select(flashattn_stream& stream, const flashattn_select_args& args) {
  const Select s = validate(stream, args);
  if (!has_work(s)) return empty_plan("the lists are empty");
  flashattn_plan plan{};
  stream.backend.plan_select(stream.queue, s, plan);
  return plan;
}

void run_select(flashattn_stream& stream, const flashattn_select_args& args, Workspace workspace) {
  const Select s = validate(stream, args);
  if (has_work(s)) stream.backend.select(stream.queue, s, workspace);
}

}  // namespace flashattn
