// The router's rules, on kernels that only record their launches.
#include "gpu/dispatch/route.h"

#include <string>

#include "tests/unit/calls.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

using gpu::AttentionKernel;
using gpu::AttentionTask;
using gpu::Obstacle;
using List = gpu::Kernels<Attention>;

const Queue kQueue{};
constexpr int kFew = 4;

// Each launch as "<name> <least queries>-<most> at <its offset in the workspace>; ".
std::string launches;

template <char kName, int kBytes>
AttentionKernel recording(Features accepts = {}) {
  static constexpr char kText[] = {kName, 0};
  AttentionKernel kernel;
  kernel.name = kText;
  kernel.id = {FLASHATTN_KERNEL_FORWARD};
  kernel.accepts = accepts;
  kernel.workspace_bytes = [](const AttentionTask&) -> uint64_t { return kBytes; };
  kernel.run = [](const AttentionTask& task, void* workspace) {
    const int most = task.queries.end - 1;
    const auto offset =
        reinterpret_cast<uintptr_t>(workspace) - reinterpret_cast<uintptr_t>(somewhere());
    launches += kText + (" " + std::to_string(task.queries.begin)) + "-" +
                (most == kMaxTokens ? "" : std::to_string(most)) + " at " + std::to_string(offset) +
                "; ";
  };
  return kernel;
}

AttentionKernel decode() {
  AttentionKernel kernel = recording<'d', 700>();
  kernel.most_queries = [](const Attention& a) { return a.q_tokens <= kFew ? kMaxTokens : kFew; };
  return kernel;
}

// It takes heads of up to 128.
AttentionKernel forward() {
  AttentionKernel kernel = recording<'f', 100>({Feature::kSoftcap});
  kernel.skips_short_sequences = true;
  kernel.why_not = [](const Attention& a) {
    return Obstacle{"the head", a.head_size > 128 ? "is wide" : nullptr};
  };
  return kernel;
}

AttentionKernel general() {
  AttentionKernel kernel = recording<'g', 0>({Feature::kSoftcap, Feature::kFp32, Feature::kSinks});
  kernel.is_general = true;
  return kernel;
}

// It turns fp32 into bf16.
AttentionKernel narrowing() {
  AttentionKernel kernel = recording<'n', 300>({Feature::kFp32});
  kernel.wants = [](const Attention& a) { return a.q.type == Type::kFp32; };
  kernel.prepared_call = [](const Attention& a, void*) {
    return plain_call(a.q_tokens, a.head_size);
  };
  return kernel;
}

flashattn_plan plan_of(const List& kernels, const Attention& a) {
  gpu::Route<Attention> route(kQueue, {});
  route.add(kernels, a);
  flashattn_plan plan{};
  route.describe(plan);
  return plan;
}

std::string launches_of(const List& kernels, const Attention& a, uint64_t bytes) {
  launches.clear();
  gpu::Route<Attention> route(kQueue, {somewhere(), bytes});
  route.add(kernels, a);
  route.run();
  return launches;
}

std::string launches_of(const List& kernels, const Attention& a) {
  return launches_of(kernels, a, plan_of(kernels, a).workspace_bytes);
}

TEST_CASE("sequences go to kernels by their number of queries") {
  const List kernels{decode(), forward(), general()};
  CHECK(launches_of(kernels, plain_call(kFew)) == "d 1- at 0; ");
  CHECK(launches_of(kernels, plain_call(64)) == "d 1-4 at 0; f 5- at 0; ");
  const flashattn_plan plan = plan_of(kernels, plain_call(64));
  CHECK(std::string(plan.kernel) == "d; f");
  CHECK(plan.workspace_bytes == 700);
  CHECK(std::string(plan.fallback_reason).empty());
}

TEST_CASE("a kernel that cannot skip short sequences takes them too") {
  CHECK(launches_of({decode(), forward(), general()}, plain_call(64, 256)) == "g 1- at 0; ");
}

TEST_CASE("a kernel is passed over where it does not pay, and gives no reason") {
  AttentionKernel chunks = recording<'c', 0>();
  chunks.pays = [](const Queue&, const Attention& a) { return a.q_tokens < 100; };
  CHECK(launches_of({chunks, forward()}, plain_call(64)) == "c 1- at 0; ");
  CHECK(launches_of({chunks, forward()}, plain_call(640)) == "f 1- at 0; ");
  Attention a = plain_call(64, 256);
  a.softcap = 30;
  CHECK(std::string(plan_of({chunks, forward(), general()}, a).fallback_reason) ==
        "the head is wide");
}

TEST_CASE("a kernel gets no feature that it has not declared") {
  Attention a = plain_call(1);
  a.softcap = 30;
  CHECK(launches_of({decode(), forward(), general()}, a) == "f 1- at 0; ");
}

TEST_CASE("a feature that no kernel declares is refused, not ignored") {
  Attention a = plain_call(64);
  a.alibi = {somewhere<float>(), 1};
  const List kernels{decode(), forward(), general()};
  CHECK(refusal_of([&] { plan_of(kernels, a); }) ==
        doctest::Contains("alibi is set, which no kernel"));
  CHECK(refusal_of([&] { launches_of(kernels, a, 1000); }) == doctest::Contains("alibi is set"));
  CHECK(launches.empty());
}

TEST_CASE("the general kernel comes with the reason of the one that was made for the call") {
  const auto reason = [](const List& kernels, const Attention& a) {
    return std::string(plan_of(kernels, a).fallback_reason);
  };
  Attention sinks = plain_call(64);
  sinks.sinks = {somewhere<float>(), 1};
  AttentionKernel special = recording<'s', 0>();
  special.wants = [](const Attention& a) { return static_cast<bool>(a.sinks); };
  CHECK(reason({decode(), forward(), special, general()}, plain_call(64, 256)) ==
        "the head is wide");
  CHECK(reason({decode(), forward(), general()}, sinks) ==
        "sinks is set, which the f kernel does not take");
  CHECK(reason({forward(), special, general()}, sinks) ==
        "sinks is set, which the s kernel does not take");
  CHECK(reason({general()}, sinks) == "this GPU has no tuned kernel for the operation");
}

TEST_CASE("prepared data keeps its part of the workspace") {
  const List kernels{narrowing(), decode(), forward(), general()};
  const Attention a = plain_call(64, 128, Type::kFp32);
  CHECK(launches_of(kernels, a) == "n 1- at 0; d 1-4 at 512; f 5- at 512; ");
  CHECK(plan_of(kernels, a).workspace_bytes == 512 + 700);
}

TEST_CASE("a preparing kernel takes the short sequences of an earlier one") {
  AttentionKernel early = decode();
  early.accepts = {Feature::kFp32};
  early.wants = narrowing().wants;
  CHECK(launches_of({early, narrowing(), forward()}, plain_call(64, 128, Type::kFp32)) ==
        "n 1- at 0; f 1- at 512; ");
}

TEST_CASE("results are delivered after the last kernel of the prepared call") {
  AttentionKernel preparer = narrowing();
  preparer.deliver = recording<'r', 0>().run;
  AttentionKernel early = decode();
  early.accepts = {Feature::kFp32};
  early.wants = preparer.wants;
  const Attention a = plain_call(64, 128, Type::kFp32);
  const char* const expected = "n 1- at 0; d 1-4 at 512; f 5- at 512; r 1- at 0; ";
  CHECK(launches_of({preparer, decode(), forward()}, a) == expected);
  CHECK(launches_of({early, preparer, decode(), forward()}, a) == expected);
}

TEST_CASE("nothing is prepared for the general kernel") {
  CHECK(launches_of({narrowing(), decode(), forward(), general()},
                    plain_call(64, 256, Type::kFp32)) == "g 1- at 0; ");
}

TEST_CASE("a workspace that is too small for a later step launches nothing") {
  const List kernels{narrowing(), forward()};
  CHECK(refusal_of([&] { launches_of(kernels, plain_call(64, 128, Type::kFp32), 611); }) ==
        "workspace has 611 bytes; expected at least 612");
  CHECK(launches.empty());
}

}  // namespace
}  // namespace flashattn::test
