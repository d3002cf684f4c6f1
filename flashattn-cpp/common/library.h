// Shared libraries opened at run time: GPU drivers and plug-ins. They are never closed.
#pragma once

#include <dlfcn.h>

#include "common/error.h"

namespace flashattn {

class Library {
 public:
  // `role` says in a failure's message what the library is for.
  Library(const char* path, const char* role)
      : handle_(dlopen(path, RTLD_NOW | RTLD_LOCAL)), role_(role) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): dlerror's state is per thread.
    if (handle_ == nullptr) fail(FLASHATTN_UNAVAILABLE, "no %s: %s", role, dlerror());
  }

  // Whether the process has opened it already.
  static bool is_open(const char* name) { return dlopen(name, RTLD_NOW | RTLD_NOLOAD) != nullptr; }
  static bool can_open(const char* name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL) != nullptr; }

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) fail(FLASHATTN_UNAVAILABLE, "the %s has no function %s", role_, name);
    return reinterpret_cast<Function*>(symbol);
  }

 private:
  void* handle_;
  const char* role_;
};

}  // namespace flashattn
