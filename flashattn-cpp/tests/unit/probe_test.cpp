// Which NVIDIA cards and drivers each plug-in is offered for.
#include <cstring>

#include "tests/unit/mock_driver.h"
#include "tests/unit/run.h"

namespace flashattn::test {
namespace {

bool serves(int32_t backend, int architecture, int driver) {
  pretend_card(architecture, driver);
  return flashattn_backend_probe(backend, 0, nullptr) == FLASHATTN_OK;
}

bool refuses(int32_t backend, int architecture, int driver, const char* words) {
  pretend_card(architecture, driver);
  flashattn_error error;
  return flashattn_backend_probe(backend, 0, &error) == FLASHATTN_UNAVAILABLE &&
         std::strstr(error.message, words) != nullptr;
}

void machine_code_needs_cuda_12(Random& /*random*/) {
  for (const int architecture : {80, 86, 89}) {
    FA_CHECK(serves(FLASHATTN_BACKEND_SM80, architecture, 12000));
    FA_CHECK(refuses(FLASHATTN_BACKEND_SM80, architecture, 11080, "needs 12.0 (driver 525)"));
  }
  FA_CHECK(serves(FLASHATTN_BACKEND_SM80, 120, 12080));
  FA_CHECK(serves(FLASHATTN_BACKEND_SM90, 90, 12000));
  FA_CHECK(refuses(FLASHATTN_BACKEND_SM90, 90, 11080, "needs 12.0 (driver 525)"));
}

void ptx_needs_cuda_12_9(Random& /*random*/) {
  for (const int architecture : {90, 100, 103, 130}) {
    FA_CHECK(serves(FLASHATTN_BACKEND_SM80, architecture, 12090));
    FA_CHECK(refuses(FLASHATTN_BACKEND_SM80, architecture, 12080, "needs 12.9 (driver 575)"));
  }
}

void other_cards_are_refused(Random& /*random*/) {
  FA_CHECK(refuses(FLASHATTN_BACKEND_SM80, 75, 13000, "needs 8.0 or later"));
  FA_CHECK(refuses(FLASHATTN_BACKEND_SM90, 100, 13000, "needs 9.0"));
}

}  // namespace
}  // namespace flashattn::test

int main() {
  using namespace flashattn::test;
  return run({{{"machine code needs CUDA 12", 1, machine_code_needs_cuda_12},
               {"PTX needs CUDA 12.9", 1, ptx_needs_cuda_12_9},
               {"other cards are refused", 1, other_cards_are_refused}}});
}
