// Finds and opens the user's HIP runtime.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

#include "common/hip.h"
#include "common/library.h"

// Calls a function of common/hip.h, as in FA_HIP(hipSetDevice)(0).
#define FA_HIP(name)                                                               \
  ([] {                                                                            \
    static auto* const function =                                                  \
        ::flashattn::hip::library().find<decltype(::flashattn::hip::name)>(#name); \
    return function;                                                               \
  }())

namespace flashattn::hip {

inline std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  return value == nullptr ? "" : value;
}

inline Library find_library() {
  constexpr const char* kRole = "HIP runtime";
  constexpr const char* kNames[] = {"libamdhip64.so.7", "libamdhip64.so.6"};
  const std::string chosen = environment("FLASHATTN_HIP_LIBRARY");
  if (!chosen.empty()) return {chosen.c_str(), "HIP runtime at FLASHATTN_HIP_LIBRARY"};
  // The caller's streams and memory mean something only to the runtime that made them.
  for (const char* name : kNames) {
    if (Library::is_open(name)) return {name, kRole};
  }
  const auto in_folder = [&](const std::string& folder) -> std::string {
    for (const char* name : kNames) {
      if (access((folder + name).c_str(), F_OK) == 0) return folder + name;
    }
    return "";
  };
  const std::string root = environment("ROCM_PATH");
  std::string path = root.empty() ? "" : in_folder(root + "/lib/");
  if (!path.empty()) return {path.c_str(), kRole};
  for (const char* name : kNames) {
    if (Library::can_open(name)) return {name, kRole};
  }
  path = in_folder("/opt/rocm/lib/");
  if (!path.empty()) return {path.c_str(), kRole};
  fail(FLASHATTN_UNAVAILABLE,
       "no HIP runtime: cannot load %s or %s from ROCM_PATH, the library path or /opt/rocm",
       kNames[0], kNames[1]);
}

// Throws FLASHATTN_UNAVAILABLE, with the reason, if there is none that this release can use.
inline const Library& library() {
  static const Library opened = [] {
    const Library found = find_library();
    int version = 0;
    // Without a GPU even this may fail; counting the devices then says why.
    const Status status =
        found.find<decltype(hipRuntimeGetVersion)>("hipRuntimeGetVersion")(&version);
    const int major = version / kVersionsPerMajor;
    if (status == kSuccess && major != 6 && major != 7) {
      fail(FLASHATTN_UNAVAILABLE, "the HIP runtime is of release %d; expected 6 or 7", major);
    }
    return found;
  }();
  return opened;
}

}  // namespace flashattn::hip
