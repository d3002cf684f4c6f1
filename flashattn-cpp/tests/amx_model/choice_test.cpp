// Which kernels the library takes on a processor with AMX, by the system's answer.
#include <doctest/doctest.h>

#include <cstdlib>
#include <string>

#include "flashattn.h"

namespace {

TEST_CASE("amx is the default, unless the system refuses it") {
  const std::string initial = flashattn_cpu_instruction_set();
  if (flashattn_cpu_set_instruction_set("avx512", nullptr) != FLASHATTN_OK) {
    MESSAGE("skipped: the model needs AVX-512");
    return;
  }
  flashattn_error error{};
  const int32_t status = flashattn_cpu_set_instruction_set("amx", &error);
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("FLASHATTN_AMX_MODEL_REFUSES") == nullptr) {
    CHECK(initial == "amx");
    CHECK(status == FLASHATTN_OK);
    return;
  }
  CHECK(initial.rfind("avx512", 0) == 0);
  CHECK(status == FLASHATTN_UNAVAILABLE);
  CHECK(std::string(error.message).find("Linux refuses") != std::string::npos);
  CHECK(std::string(flashattn_cpu_instruction_set()) == "avx512");
}

}  // namespace
