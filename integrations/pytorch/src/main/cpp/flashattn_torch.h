/* Puts PyTorch's scaled_dot_product_attention on flashattn's kernels, in whichever libtorch the
 * process has loaded. Statuses and errors are those of flashattn.h. */
#ifndef FLASHATTN_TORCH_H
#define FLASHATTN_TORCH_H

#include "flashattn.h"

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

/** Counts the copies of libtorch in the process. Installing needs exactly one. */
int32_t flashattn_torch_libraries(void);

/** Takes the CPU's calls from now on, and CUDA's too unless `cuda` is 0. For those, open a plug-in
 * first. The counts start from 0. No other thread may be in PyTorch's attention the first time. */
int32_t flashattn_torch_install(int32_t cuda, flashattn_error* error);

/** Leaves later calls to PyTorch. Calls that were taken still get their gradients. */
void flashattn_torch_uninstall(void);

/** How many calls were taken. */
uint64_t flashattn_torch_calls(void);

/** One of the reasons for which calls went to PyTorch, with their number; NULL after the last. */
const char* flashattn_torch_passed_on(int32_t index, uint64_t* calls);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop

#endif
