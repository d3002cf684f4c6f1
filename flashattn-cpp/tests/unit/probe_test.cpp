// Which NVIDIA cards and drivers each plug-in is offered for.
#include <cstring>

#include "tests/unit/check.h"
#include "tests/unit/mock_driver.h"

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

TEST_CASE("machine code needs CUDA 12") {
  for (const int architecture : {80, 86, 89}) {
    REQUIRE(serves(FLASHATTN_BACKEND_SM80, architecture, 12000));
    REQUIRE(refuses(FLASHATTN_BACKEND_SM80, architecture, 11080, "needs 12.0 (driver 525)"));
  }
  REQUIRE(serves(FLASHATTN_BACKEND_SM80, 120, 12080));
  REQUIRE(serves(FLASHATTN_BACKEND_SM90, 90, 12000));
  REQUIRE(refuses(FLASHATTN_BACKEND_SM90, 90, 11080, "needs 12.0 (driver 525)"));
}

TEST_CASE("PTX needs CUDA 12.9") {
  for (const int architecture : {90, 100, 103, 130}) {
    REQUIRE(serves(FLASHATTN_BACKEND_SM80, architecture, 12090));
    REQUIRE(refuses(FLASHATTN_BACKEND_SM80, architecture, 12080, "needs 12.9 (driver 575)"));
  }
}

TEST_CASE("other cards are refused") {
  REQUIRE(refuses(FLASHATTN_BACKEND_SM80, 75, 13000, "needs 8.0 or later"));
  REQUIRE(refuses(FLASHATTN_BACKEND_SM90, 100, 13000, "needs 9.0"));
}

}  // namespace
}  // namespace flashattn::test
