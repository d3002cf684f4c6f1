#include "common/error.h"
#include "flashattn_torch.h"
#include "libtorch.h"
#include "operators.h"
#include "tally.h"

namespace torch = flashattn::torch;

int32_t flashattn_torch_libraries(void) {
  int32_t count = 0;
  flashattn::guarded(nullptr, [&] { count = torch::count_libraries(); });
  return count;
}

int32_t flashattn_torch_install(int32_t cuda, flashattn_error* error) {
  return flashattn::guarded(error, [&] { torch::install(cuda != 0); });
}

void flashattn_torch_uninstall(void) { torch::uninstall(); }

uint64_t flashattn_torch_calls(void) { return torch::tally().taken(); }

const char* flashattn_torch_passed_on(int32_t index, uint64_t* calls) {
  const auto [reason, count] = torch::tally().passed_on(index);
  if (calls != nullptr) *calls = count;
  return reason;
}
