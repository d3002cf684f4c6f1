#include "cpu/processor.h"

#include <atomic>
#include <cstring>

#include "cpu/amx_support.h"
#include "cpu/backend.h"

#ifdef FA_CPU_X86
#include "cpu/x86_features.h"
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace flashattn::cpu {
namespace {

// A processor supports every level of its own architecture up to its highest.
enum Level : uint8_t { kPortable, kNeon, kAvx2, kAvx512, kAvx512Bf16, kAmx, kLevels };
constexpr const char* kNames[kLevels] = {"portable", "neon",        "avx2",
                                         "avx512",   "avx512-bf16", "amx"};

struct Support {
  Level highest;
  Level fastest;
  bool is_amx_refused = false;
};

#ifdef FA_CPU_X86
constexpr const Kernels* kKernels[kLevels] = {
    &kPortableKernels, nullptr, &kAvx2Kernels, &kAvx512Kernels, &kAvx512Bf16Kernels,
#ifdef FA_CPU_AMX
    &kAmxKernels
#endif
};

Support detect() {
  constexpr unsigned kYmmState = 0x06;
  constexpr unsigned kZmmState = 0xE6;
  const Registers extended = identify(7);
  if (!has_all(identify(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !has_all(extended.ebx, bit_AVX2) || !has_all(saved_registers(), kYmmState)) {
    return {kPortable, kPortable};
  }
  if (!has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
      !has_all(saved_registers(), kZmmState)) {
    return {kAvx2, kAvx2};
  }
  AmxSupport amx = AmxSupport::kAbsent;
#ifdef FA_CPU_AMX
  amx = request_amx();
#endif
  if (amx == AmxSupport::kGranted) return {kAmx, kAmx};
  // AMD's chips issue the bf16 dot product as often as an fp32 multiply-add, which doubles the
  // rate. Intel's issue it at most half as often.
  const Level highest = has_bf16_dot() ? kAvx512Bf16 : kAvx512;
  return {highest, identify(0).ebx == signature_AMD_ebx ? highest : kAvx512,
          amx == AmxSupport::kRefused};
}

std::string model_name() {
  const Registers parts[] = {identify(0x80000002), identify(0x80000003), identify(0x80000004)};
  char name[sizeof parts + 1] = {};
  std::memcpy(name, parts, sizeof parts);
  return name;
}
#else
#ifdef FA_CPU_ARM64
constexpr const Kernels* kKernels[kLevels] = {&kPortableKernels, &kNeonKernels};
constexpr Level kBaseline = kNeon;
#else
constexpr const Kernels* kKernels[kLevels] = {&kPortableKernels};
constexpr Level kBaseline = kPortable;
#endif

Support detect() { return {kBaseline, kBaseline}; }

std::string model_name() {
  char name[128] = {};
#ifdef __APPLE__
  size_t size = sizeof name - 1;
  (void)sysctlbyname("machdep.cpu.brand_string", name, &size, nullptr, 0);
#endif
  return name;
}
#endif

Support support() {
  static const Support detected = detect();
  return detected;
}

std::atomic<Level>& selected() {
  static std::atomic<Level> level{support().fastest};
  return level;
}

}  // namespace

const Kernels& kernels() { return *kKernels[selected()]; }

const char* instruction_set() { return kNames[selected()]; }

void set_instruction_set(const char* name) {
  if (name == nullptr) {
    selected() = support().fastest;
    return;
  }
  int level = 0;
  while (level < kLevels && std::strcmp(name, kNames[level]) != 0) ++level;
  FA_REQUIRE(
      level < kLevels,
      "instruction set is \"%.64s\"; expected portable, neon, avx2, avx512, avx512-bf16 or amx",
      name);
  if (kKernels[level] == nullptr) {
    fail(FLASHATTN_UNAVAILABLE,
         "instruction set is %s, of another architecture or system; expected up to %s", name,
         kNames[support().highest]);
  }
  if (level == kAmx && support().is_amx_refused) {
    fail(FLASHATTN_UNAVAILABLE,
         "instruction set is amx, which Linux refuses to this process, as it does if a signal "
         "stack is too small; expected up to %s",
         kNames[support().highest]);
  }
  if (level > support().highest) {
    fail(FLASHATTN_UNAVAILABLE, "instruction set is %s; this processor has nothing beyond %s", name,
         kNames[support().highest]);
  }
  selected() = static_cast<Level>(level);
}

std::string processor_name() {
  const std::string name = model_name();
  const size_t first = name.find_first_not_of(' ');
  if (first == std::string::npos) return "CPU";
  return name.substr(first, name.find_last_not_of(' ') + 1 - first);
}

}  // namespace flashattn::cpu
