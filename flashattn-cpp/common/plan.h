// Filling in a flashattn_plan.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "common/portability.h"
#include "flashattn.h"

namespace flashattn {

struct KernelId {
  int32_t kind;  // a FLASHATTN_KERNEL_*
  int32_t instructions = FLASHATTN_INSTRUCTIONS_VECTOR;
};

// Adds to the plan's text, as far as that has room.
__attribute__((format(printf, 2, 3))) inline void describe(flashattn_plan& plan, const char* format,
                                                           ...) {
  const size_t used = std::strlen(plan.kernel);
  va_list values;
  va_start(values, format);
  (void)std::vsnprintf(plan.kernel + used, sizeof plan.kernel - used, format, values);
  va_end(values);
}

// Adds a kernel, which `describe` then names. Kernels run one after another, and so share the
// workspace.
inline void add_kernel(flashattn_plan& plan, KernelId id, uint64_t workspace_bytes = 0) {
  int count = 0;
  while (count < FLASHATTN_MAX_KERNELS - 1 && plan.kernel_kinds[count] != 0) ++count;
  plan.kernel_kinds[count] = id.kind;
  plan.kernel_instructions[count] = id.instructions;
  plan.workspace_bytes = greater(plan.workspace_bytes, workspace_bytes);
  if (count > 0) describe(plan, "; ");
}

// The plan of a call that has nothing to do.
inline flashattn_plan empty_plan(const char* reason) {
  flashattn_plan plan{};
  describe(plan, "none, as %s", reason);
  return plan;
}

}  // namespace flashattn
