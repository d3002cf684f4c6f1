// Opens each plug-in that was built, and plans calls for a card that it serves.
#pragma once

#include <dlfcn.h>

#include <map>
#include <string>

#include "common/backend.h"
#include "tests/unit/check.h"

namespace flashattn::test {

struct PluginFile {
  const char* name;
  const char* path;
};

inline constexpr PluginFile kPlugins[] = {FA_PLUGINS};

inline const Backend& open(const PluginFile& file) {
  void* const library = dlopen(file.path, RTLD_NOW);
  REQUIRE(library != nullptr);
  void* const entry = dlsym(library, (std::string(kPluginSymbolPrefix) + file.name).c_str());
  REQUIRE(entry != nullptr);
  return *reinterpret_cast<const Backend* (*)()>(entry)();
}

// An H100, or an MI300X.
inline Queue card_for(const std::string& plugin) {
  if (plugin == "rocm") return {0, false, nullptr, nullptr, 304, 64 * 1024, 64 * 1024};
  return {0, false, nullptr, nullptr, 132, 227 * 1024, 228 * 1024};
}

inline const auto& planner(const Backend& backend, const Attention& /*a*/) {
  return backend.plan_attention;
}
inline const auto& planner(const Backend& backend, const Backward& /*call*/) {
  return backend.plan_backward;
}
inline const auto& planner(const Backend& backend, const SoftmaxMatmul& /*call*/) {
  return backend.plan_softmax_matmul;
}

template <class Call>
flashattn_plan plan_of(const PluginFile& file, const Call& call) {
  flashattn_plan plan{};
  planner(open(file), call)(card_for(file.name), call, plan);
  return plan;
}

// The kernels' ids in words, such as "decode/mma.sync forward/wgmma", and "general" after those of
// a plan that has a reason.
inline std::string ids_of(const flashattn_plan& plan) {
  const std::map<int32_t, std::string> kinds{
      {FLASHATTN_KERNEL_FORWARD, "forward"},
      {FLASHATTN_KERNEL_DECODE, "decode"},
      {FLASHATTN_KERNEL_CHUNK, "chunk"},
      {FLASHATTN_KERNEL_GATHER, "gather"},
      {FLASHATTN_KERNEL_SURVEY, "survey"},
      {FLASHATTN_KERNEL_LATENT, "latent"},
      {FLASHATTN_KERNEL_EIGHT_BIT, "8-bit"},
      {FLASHATTN_KERNEL_REGROUPED_FORWARD, "regrouped"},
      {FLASHATTN_KERNEL_PROBS, "probs"},
      {FLASHATTN_KERNEL_BACKWARD, "backward"},
      {FLASHATTN_KERNEL_REGROUPED_BACKWARD, "regrouped-backward"},
      {FLASHATTN_KERNEL_QUANTIZE, "quantize"},
      {FLASHATTN_KERNEL_SOFTMAX_MATMUL, "matmul"}};
  const std::map<int32_t, std::string> instructions{{FLASHATTN_INSTRUCTIONS_VECTOR, ""},
                                                    {FLASHATTN_INSTRUCTIONS_MMA_SYNC, "/mma.sync"},
                                                    {FLASHATTN_INSTRUCTIONS_WGMMA, "/wgmma"},
                                                    {FLASHATTN_INSTRUCTIONS_MFMA, "/mfma"}};
  std::string ids;
  for (int i = 0; plan.kernel_kinds[i] != 0; ++i) {
    ids += (i > 0 ? " " : "") + kinds.at(plan.kernel_kinds[i]) +
           instructions.at(plan.kernel_instructions[i]);
  }
  return plan.fallback_reason[0] != 0 ? ids + " general" : ids;
}

template <class Call>
void expect(const Call& call, const char* sm90, const char* sm80, const char* rocm) {
  const std::map<std::string, std::string> expected{{"sm90", sm90}, {"sm80", sm80}, {"rocm", rocm}};
  for (const PluginFile& file : kPlugins) {
    CAPTURE(std::string(file.name));
    CHECK(ids_of(plan_of(file, call)) == expected.at(file.name));
  }
}

inline void expect_tuned_forward(const Attention& a) {
  expect(a, "forward/wgmma", "forward/mma.sync", "forward/mfma");
}

inline void expect_general(const Attention& a, const char* reason) {
  expect(a, "forward general", "forward general", "forward general");
  for (const PluginFile& file : kPlugins) {
    CHECK(doctest::String(plan_of(file, a).fallback_reason) == doctest::Contains(reason));
  }
}

// The plan's text, if the plug-in was built.
template <class Call>
void expect_on_sm90(const Call& call, const char* text) {
  for (const PluginFile& file : kPlugins) {
    if (std::string(file.name) == "sm90")
      CHECK(doctest::String(plan_of(file, call).kernel) == doctest::Contains(text));
  }
}

}  // namespace flashattn::test
