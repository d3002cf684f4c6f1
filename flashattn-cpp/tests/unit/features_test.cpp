// A call's features, and the CPU's refusal of one that it has not declared.
#include "cpu/backend.h"
#include "tests/unit/calls.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

bool has_only(Features features, Features expected) {
  return !(features - expected) && !(expected - features);
}

TEST_CASE("plain attention has no feature") { CHECK_FALSE(features_of(plain_call(64))); }

TEST_CASE("options are features, and a precision is none") {
  Attention a = plain_call(64);
  a.softcap = 30;
  a.window_right = 0;
  a.precision = Precision::kFp8;
  CHECK(has_only(features_of(a), {Feature::kSoftcap, Feature::kBand}));
  Backward call = backward_of(a);
  call.deterministic = true;
  CHECK(has_only(features_of(call), features_of(a) + Feature::kDeterministic));
}

TEST_CASE("the CPU refuses a feature that it has not declared") {
  const Backend& cpu = cpu::backend();
  const Attention a = with_centred_keys(plain_call(64));
  const doctest::Contains cause("the keys are centred, which no kernel");
  flashattn_plan plan{};
  CHECK(refusal_of([&] { cpu.plan_attention({}, a, plan); }) == cause);
  CHECK(refusal_of([&] { cpu.attention({}, a, {}); }) == cause);
  CHECK(refusal_of([&] { cpu.plan_backward({}, backward_of(a), plan); }) == cause);
  CHECK(refusal_of([&] { cpu.backward({}, backward_of(a), {}); }) == cause);
}

}  // namespace
}  // namespace flashattn::test
