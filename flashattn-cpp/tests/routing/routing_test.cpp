// Which kernels each plug-in gives a call.
#include "tests/routing/plans.h"
#include "tests/unit/calls.h"

namespace flashattn::test {
namespace {

// A ragged q over a cache.
Attention as_server_step(Attention a) {
  a.cu_q = a.k_len = {somewhere<int32_t>(), 1};
  a.q.batch_stride = a.out.batch_stride = a.lse.batch_stride = 0;
  return a;
}

Attention with_cache_of(Type type, Attention a) {
  a.k.type = a.v.type = type;
  a.k_quantisation.scales = a.v_quantisation.scales = {somewhere(), Type::kFp32, 0, 0, 0, 0};
  return a;
}

Attention with_batch(int sequences, Attention a) {
  a.batch = sequences;
  return a;
}

Attention with_keys(int keys, Attention a) {
  a.k_tokens = keys;
  return a;
}

Attention with_pages(int size, Attention a) {
  a.k_len = {somewhere<int32_t>(), 1};
  a.pages.table = {somewhere<int32_t>(), a.k_tokens / size, 1};
  a.pages.size = size;
  a.pages.count = a.batch * a.k_tokens / size;
  return a;
}

Attention with_dropout(Attention a) {
  a.dropout = {0, 0, 1 << 15, 2};
  return a;
}

Attention with_precision(Precision precision, Attention a) {
  a.precision = precision;
  return a;
}

Attention with_ranges(Attention a) {
  a.ranges = {{somewhere(), Type::kInt32, 0, 2, 0, 0}, 1, 1};
  a.survey.queries = a.q_tokens;
  a.survey.keys = a.k_tokens;
  return a;
}

// Each query keeps 3 of its 32 blocks of keys.
Attention with_lists(Attention a) {
  a.kept = {
      packed_rows(Type::kInt32, a.q_tokens, a.q_heads, 3), 3, a.q_tokens, 1, 128, 1, true, {}};
  return a;
}

Attention latent_call() {
  Attention a = plain_call(1, 576, Type::kBf16, 1);
  a.values_from_keys = true;
  a.value_size = 512;
  return a;
}

TEST_CASE("a prompt takes the forward kernel") { expect_tuned_forward(plain_call(4096)); }

TEST_CASE("few queries are decoded") {
  expect(plain_call(1), "decode/mma.sync", "decode/mma.sync", "decode/mfma");
  expect(with_batch(64, plain_call(4)), "decode/mma.sync", "decode/mma.sync", "decode/mfma");
}

TEST_CASE("rows beyond one tile of decoding are a chunk, unless the call is small") {
  expect(with_batch(64, plain_call(5)), "chunk/wgmma", "chunk/mma.sync", "decode/mfma");
  expect(with_batch(1, plain_call(8)), "decode/mma.sync", "decode/mma.sync", "decode/mfma");
  expect(plain_call(17), "chunk/wgmma", "chunk/mma.sync", "forward/mfma");
  expect(plain_call(256), "chunk/wgmma", "chunk/mma.sync", "forward/mfma");
}

TEST_CASE("a server's step is decoded as far as its sequences are short") {
  expect(as_server_step(plain_call(1024)), "chunk/wgmma", "decode/mma.sync chunk/mma.sync",
         "decode/mfma forward/mfma");
  Attention invariant = as_server_step(plain_call(1024));
  invariant.batch_invariant = true;
  expect(invariant, "decode/mma.sync chunk/wgmma forward/wgmma",
         "decode/mma.sync chunk/mma.sync forward/mma.sync", "decode/mfma forward/mfma");
}

TEST_CASE("trees and shared prefixes are chunks at any size") {
  Attention tree = plain_call(2);
  tree.parents = {somewhere<int32_t>(), 2, 1};
  expect(tree, "chunk/wgmma", "chunk/mma.sync", "forward general");
  Attention sharing = with_pages(16, plain_call(1));
  sharing.shared_prefix = true;
  expect(sharing, "chunk/wgmma", "chunk/mma.sync", "decode/mfma");
}

TEST_CASE("NVIDIA's main kernels get tables only after a survey") {
  expect(with_ranges(plain_call(3072)), "survey forward/wgmma", "survey forward/mma.sync",
         "forward general");
  expect(with_batch(64, with_ranges(plain_call(1))), "survey decode/mma.sync",
         "survey decode/mma.sync", "forward general");
  expect(backward_of(with_ranges(plain_call(3072))), "survey backward/wgmma",
         "survey backward/mma.sync", "backward general");
}

TEST_CASE("Hopper aligns a shared bias for TMA, but makes no matrix of a relative one") {
  Attention a = with_keys(1500, with_batch(8, plain_call(1500)));
  a.survey.queries = a.survey.keys = a.most_queries = a.most_keys = 1500;
  a.bias = {somewhere(), Type::kBf16, 0, 1500, int64_t{1500} * 1500, 1};
  expect(a, "gather survey forward/wgmma", "survey forward/mma.sync", "forward/mfma");
  expect(backward_of(a), "gather survey backward/wgmma", "survey backward/mma.sync",
         "backward general");

  Attention aligned = a;
  aligned.bias.token_stride = 1504;
  Attention own = a;
  own.bias.batch_stride = a.q_heads * a.bias.head_stride;
  Attention relative = a;
  relative.bias.token_stride = 1;
  Attention with_alibi = a;
  with_alibi.alibi = {somewhere<float>(), 1};
  Attention huge = with_keys(5001, with_batch(8, plain_call(5001)));
  huge.survey.queries = huge.survey.keys = huge.most_queries = huge.most_keys = 5001;
  huge.bias = {somewhere(), Type::kBf16, 0, 5001, int64_t{5001} * 5001, 1};
  for (const Attention& other : {aligned, own, relative, with_alibi, huge})
    expect(other, "survey forward/wgmma", "survey forward/mma.sync", "forward/mfma");

  a.q.type = a.k.type = a.v.type = a.out.type = a.bias.type = Type::kFp32;
  expect(backward_of(a), "backward/mma.sync", "backward/mma.sync", "backward general");
}

TEST_CASE("Hopper pads heads of 160 to 192, in a call without options") {
  const Attention a = plain_call(4096, 160);
  expect_on_sm90(a, "heads 192/192");
  expect_on_sm90(backward_of(a), "heads 192");
  expect_on_sm90(with_dropout(a), "heads 256/256");
}

TEST_CASE("ranges over many ragged sequences need a workspace that is linear in the tokens") {
  Attention a = as_server_step(with_batch(4096, plain_call(1 << 20)));
  a.k_tokens = a.q_tokens;
  a.cu_k = a.cu_q;
  a.k_len = {};
  a = with_ranges(a);
  for (const PluginFile& file : kPlugins) CHECK(plan_of(file, a).workspace_bytes < 4 << 20);
}

TEST_CASE("ranges over a million tokens need less workspace than a tenth of q") {
  Attention a = with_batch(1, plain_call(1 << 20));
  a.k_tokens = a.q_tokens;
  a = with_ranges(a);
  const uint64_t q_bytes = uint64_t{2} * a.q_tokens * a.q_heads * a.head_size;
  for (const PluginFile& file : kPlugins) CHECK(plan_of(file, a).workspace_bytes < q_bytes / 10);
}

TEST_CASE("ranges that may be documents get both forms of the call, in both passes") {
  Attention a = with_batch(1, plain_call(4096));
  a.k_tokens = a.q_tokens;
  a = with_ranges(a);
  expect(a, "survey survey forward/wgmma", "survey survey forward/mma.sync", "forward general");
  expect(backward_of(a), "survey survey backward/wgmma", "survey survey backward/mma.sync",
         "backward general");
}

TEST_CASE("many short sequences have a kernel, which leaves long ragged ones to the main kernel") {
  Attention a = with_batch(64, plain_call(64, 64));
  a.k_tokens = a.q_tokens;
  expect(a, "forward/mma.sync", "forward/mma.sync", "forward/mfma");
  expect(with_batch(1, a), "forward/mma.sync", "forward/mma.sync", "forward/mfma");
  expect_tuned_forward(with_keys(256, with_batch(256, plain_call(256, 128, Type::kBf16, 8))));
  a.q_tokens = a.k_tokens = 64 * 50;
  a.cu_q = a.cu_k = {somewhere<int32_t>(), 1};
  expect(a, "forward/mma.sync forward/wgmma", "forward/mma.sync forward/mma.sync", "forward/mfma");
  a.batch_invariant = true;
  expect_tuned_forward(a);
}

TEST_CASE("Hopper gives a small call one launch, and splits its keys to fill the card") {
  expect(with_keys(128, plain_call(1)), "forward/mma.sync", "decode/mma.sync", "decode/mfma");
  expect(with_ranges(with_keys(128, plain_call(128))), "forward/mma.sync",
         "survey forward/mma.sync", "forward general");
  expect_on_sm90(with_keys(2048, plain_call(1)), "split 8x4");
  expect(with_pages(16, with_keys(128, plain_call(1))), "decode/mma.sync", "decode/mma.sync",
         "decode/mfma");
  Attention invariant = with_keys(128, plain_call(128));
  invariant.batch_invariant = true;
  expect_tuned_forward(invariant);
}

TEST_CASE("a small call in fp32 is not decoded, and Hopper splits its keys") {
  expect(with_keys(100, plain_call(1, 64, Type::kFp32)), "forward/mma.sync", "forward/mma.sync",
         "forward general");
  expect_on_sm90(with_keys(512, plain_call(64, 128, Type::kFp32)), "tile 64x32, split 8");
}

TEST_CASE("Hopper has a backward kernel for few keys, which leaves long ragged sequences") {
  Attention a = with_keys(64, plain_call(64, 64));
  expect(backward_of(a), "backward/mma.sync", "backward/mma.sync", "backward general");
  expect(backward_of(with_keys(129, a)), "backward/wgmma", "backward/mma.sync", "backward general");
  expect(backward_of(with_batch(1024, with_keys(128, plain_call(128)))), "backward/wgmma",
         "backward/mma.sync", "backward general");
  a.batch = 64;
  a.q_tokens = a.k_tokens = 64 * 50;
  a.cu_q = a.cu_k = {somewhere<int32_t>(), 1};
  expect(backward_of(a), "backward/mma.sync backward/wgmma", "backward/mma.sync",
         "backward general");
}

TEST_CASE("the precision bf16 rounds a prompt in fp32, and no step of decoding") {
  expect(with_precision(Precision::kBf16, plain_call(4096, 128, Type::kFp32)),
         "gather forward/wgmma", "gather forward/mma.sync", "forward general");
  expect(with_precision(Precision::kBf16, plain_call(1, 128, Type::kFp32)), "decode/mma.sync",
         "decode/mma.sync", "forward general");
}

TEST_CASE("dropout is never decoded") {
  expect_tuned_forward(with_batch(64, with_dropout(plain_call(1))));
}

TEST_CASE("a prompt over a quantised cache is gathered, and so are tiny pages for TMA") {
  expect(with_cache_of(Type::kE4m3, plain_call(4096)), "gather forward/wgmma",
         "gather forward/mma.sync", "forward/mfma");
  expect(as_server_step(with_cache_of(Type::kE4m3, plain_call(1024, 256))),
         "gather chunk/wgmma decode/mma.sync", "gather chunk/mma.sync decode/mma.sync",
         "decode/mfma forward/mfma");
  expect(with_pages(1, plain_call(4096)), "gather forward/wgmma", "forward/mma.sync",
         "forward/mfma");
}

TEST_CASE("gathering needs no more workspace for a larger batch") {
  for (const PluginFile& file : kPlugins) {
    const Attention a = with_batch(4096, with_cache_of(Type::kE4m3, plain_call(1024)));
    CHECK(plan_of(file, a).workspace_bytes < uint64_t{300} << 20);
  }
}

TEST_CASE("fp32 takes tensor cores on NVIDIA GPUs, but not over a quantised cache") {
  const Attention prompt = plain_call(1024, 128, Type::kFp32);
  expect(prompt, "forward/mma.sync", "forward/mma.sync", "forward general");
  expect(as_server_step(plain_call(2048, 128, Type::kFp32)), "decode/mma.sync forward/mma.sync",
         "decode/mma.sync forward/mma.sync", "forward general");
  expect(plain_call(32, 128, Type::kFp32), "decode/mma.sync", "decode/mma.sync", "forward general");
  expect(plain_call(256, 128, Type::kFp32), "forward/mma.sync", "decode/mma.sync",
         "forward general");
  Attention narrow = with_pages(16, plain_call(1, 128, Type::kFp32));
  narrow.k.type = narrow.v.type = Type::kBf16;
  expect(narrow, "decode/mma.sync", "decode/mma.sync", "forward general");
  expect(with_cache_of(Type::kInt8, prompt), "forward general", "forward general",
         "forward general");
}

TEST_CASE("other types, sizes and layouts take the general kernel, and say why") {
  expect_general(plain_call(1024, 512, Type::kFp32), "the type is fp32");
  expect_general(with_cache_of(Type::kE4m3, plain_call(1024, 100)),
                 "the head size is not a multiple of 8");
  Attention mixed = with_cache_of(Type::kE4m3, plain_call(4096));
  mixed.v.type = Type::kInt8;
  expect(mixed, "gather forward/wgmma", "gather forward/mma.sync", "forward general");
}

TEST_CASE("NVIDIA's plug-ins repack odd sizes and layouts for any tuned kernel") {
  Attention strided = plain_call(4096);
  strided.v.channel_stride = 2;
  expect(strided, "gather forward/wgmma", "gather forward/mma.sync", "forward general");
  expect(as_server_step(plain_call(1024, 100)), "gather chunk/wgmma",
         "gather decode/mma.sync chunk/mma.sync", "forward general");
  expect(backward_of(plain_call(1024, 100)), "gather backward/wgmma", "gather backward/mma.sync",
         "backward general");
  expect(backward_of(plain_call(1024, 100, Type::kFp32)), "gather backward/mma.sync",
         "gather backward/mma.sync", "backward general");
  expect(plain_call(1, 300), "gather decode/mma.sync", "gather decode/mma.sync", "forward general");
}

TEST_CASE("repacking copies the pages of a table, and not those of the pool") {
  Attention a = with_pages(16, plain_call(1, 100));
  a.pages.count = 1 << 20;
  expect(a, "gather decode/mma.sync", "gather decode/mma.sync", "forward general");
  for (const PluginFile& file : kPlugins)
    CHECK(plan_of(file, a).workspace_bytes < uint64_t{64} << 20);
  expect_general(with_batch(4096, a), "the head size is not a multiple of 8");
}

TEST_CASE("NVIDIA's plug-ins have kernels for wide heads") {
  expect(plain_call(1, 512), "decode/mma.sync", "decode/mma.sync", "forward general");
  expect(plain_call(32, 320), "chunk/mma.sync", "chunk/mma.sync", "forward general");
  expect(plain_call(4096, 512), "forward/wgmma", "forward/mma.sync", "forward general");
  expect(plain_call(4096, 576), "forward/mma.sync", "forward/mma.sync", "forward general");
  expect(as_server_step(plain_call(4096, 512)), "decode/mma.sync chunk/mma.sync forward/wgmma",
         "decode/mma.sync chunk/mma.sync forward/mma.sync", "forward general");
  expect(backward_of(plain_call(4096, 512)), "backward/mma.sync", "backward/mma.sync",
         "backward general");
  expect(with_dropout(plain_call(4096, 512)), "forward/mma.sync", "forward general",
         "forward general");
  expect(with_dropout(plain_call(4096, 576)), "forward general", "forward general",
         "forward general");
}

TEST_CASE("a wide quantised cache is decoded as it is if it can be, and else gathered") {
  expect(with_cache_of(Type::kE4m3, plain_call(1, 512)), "decode/mma.sync", "decode/mma.sync",
         "forward general");
  expect(with_cache_of(Type::kE5m2, plain_call(1, 512)), "gather decode/mma.sync",
         "gather decode/mma.sync", "forward general");
  Attention prompt = with_cache_of(Type::kE4m3, plain_call(4096, 512));
  expect(prompt, "gather decode/mma.sync chunk/mma.sync forward/wgmma",
         "gather decode/mma.sync chunk/mma.sync forward/mma.sync", "forward general");
}

TEST_CASE("backward for wide heads needs memory that is linear in the length") {
  Attention a = plain_call(1 << 16, 512);
  a.k_tokens = a.q_tokens;
  const uint64_t elements = uint64_t{512} * a.batch * a.q_tokens * a.q_heads;
  for (const PluginFile& file : kPlugins)
    CHECK(plan_of(file, backward_of(a)).workspace_bytes < 9 * elements);
}

TEST_CASE("a latent cache takes the latent kernel, or the general one for its reason") {
  expect(latent_call(), "latent/wgmma", "latent/mma.sync", "latent/mfma");
  Attention alibi = latent_call();
  alibi.alibi = {somewhere<float>(), 1};
  expect_general(alibi, "alibi is set");
}

TEST_CASE("indices have a general kernel of their own, which takes no option on positions") {
  Attention a = plain_call(1);
  a.indices = {true, 64, packed_rows(Type::kInt32, a.q_tokens, 1, 64)};
  expect_general(a, "indices is set without v_from_k");
  a.alibi = {somewhere<float>(), 1};
  for (const PluginFile& file : kPlugins) {
    CHECK(refusal_of([&] { plan_of(file, a); }) ==
          doctest::Contains("alibi is set, which no kernel"));
  }
}

TEST_CASE("only sm90 multiplies in 8 bits") {
  Attention a = plain_call(1024, 128, Type::kE4m3);
  a.out.type = Type::kBf16;
  expect(a, "8-bit/wgmma", "forward general", "forward general");
  expect(with_lists(a), "8-bit/wgmma", "forward general", "forward general");
  expect(with_pages(16, a), "gather 8-bit/wgmma", "forward general", "forward general");
  a.softcap = 30;
  expect(a, "forward general", "forward general", "forward general");
}

TEST_CASE("a precision that would be slower is exact, unless the batch must not decide") {
  const auto prompt = [](int tokens, int size) {
    Attention a = plain_call(tokens, size);
    a.k_tokens = tokens;
    return with_precision(Precision::kFp8, with_batch(8, a));
  };
  const auto expect_eight_bits = [](const Attention& a) {
    expect(a, "quantize 8-bit/wgmma", "forward/mma.sync", "forward/mfma");
  };
  for (const int size : {112, 128, 256}) expect_eight_bits(prompt(16384, size));
  for (const int size : {64, 96}) expect_tuned_forward(prompt(16384, size));
  Attention windowed = prompt(16384, 128);
  windowed.window_left = windowed.window_right = 256;
  for (Attention a : {prompt(1024, 128), windowed}) {
    expect_tuned_forward(a);
    a.batch_invariant = true;
    expect_eight_bits(a);
  }
}

TEST_CASE("a precision quantises only what the 8-bit kernel then takes") {
  const Attention prompt = with_precision(Precision::kFp8, with_batch(8, plain_call(4096)));
  expect(prompt, "quantize 8-bit/wgmma", "forward/mma.sync", "forward/mfma");
  expect_tuned_forward(with_dropout(prompt));
  expect_tuned_forward(with_precision(Precision::kInt8, plain_call(4096, 72)));
  expect(with_precision(Precision::kFp8, plain_call(1)), "decode/mma.sync", "decode/mma.sync",
         "decode/mfma");
  expect(as_server_step(prompt), "decode/mma.sync chunk/wgmma", "decode/mma.sync chunk/mma.sync",
         "decode/mfma forward/mfma");
}

TEST_CASE("NVIDIA's plug-ins regroup short lists of single queries") {
  const Attention a = with_lists(plain_call(1024));
  expect(a, "regrouped/mma.sync", "regrouped/mma.sync", "forward/mfma");
  expect_tuned_forward(with_dropout(a));
  Backward call = backward_of(a);
  expect(call, "regrouped-backward/mma.sync", "regrouped-backward/mma.sync", "backward general");
  call.deterministic = true;
  expect(call, "backward/wgmma", "backward/mma.sync", "backward general");
}

TEST_CASE("probabilities come after attention, which stays exact") {
  Attention a = with_precision(Precision::kFp8, plain_call(4096));
  a.probs = packed_rows(Type::kBf16, a.q_tokens, a.q_heads, a.k_tokens);
  expect(a, "forward/wgmma probs/mma.sync", "forward/mma.sync probs/mma.sync",
         "forward/mfma probs");
}

TEST_CASE("backward is tuned on NVIDIA GPUs") {
  expect(backward_of(plain_call(1024)), "backward/wgmma", "backward/mma.sync", "backward general");
  expect(backward_of(plain_call(1024, 128, Type::kFp32)), "backward/mma.sync", "backward/mma.sync",
         "backward general");
}

TEST_CASE("softmax matmul is tuned for 16 bits on NVIDIA GPUs") {
  SoftmaxMatmul call{};
  call.keys = 1024;
  call.value_size = 128;
  call.scores = packed_rows(Type::kBf16, 64, 8, call.keys);
  call.v = call.out = packed_rows(Type::kBf16, call.keys, 8, call.value_size);
  expect(call, "matmul/wgmma", "matmul/mma.sync", "matmul general");
  call.v.type = Type::kFp32;
  expect(call, "matmul general", "matmul general", "matmul general");
}

TEST_CASE("every plug-in refuses a feature that none of its kernels declares for the call") {
  const doctest::Contains cause("the keys are centred, which no kernel");
  for (const PluginFile& file : kPlugins) {
    for (const Attention& a : {plain_call(1), plain_call(1024), latent_call()}) {
      CHECK(refusal_of([&] { plan_of(file, with_centred_keys(a)); }) == cause);
    }
    CHECK(refusal_of([&] { plan_of(file, backward_of(with_centred_keys(plain_call(64)))); }) ==
          cause);
  }
}

}  // namespace
}  // namespace flashattn::test
