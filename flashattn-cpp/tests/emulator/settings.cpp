#include "tests/emulator/settings.h"

#include <charconv>
#include <sstream>

#include "common/hip_library.h"
#include "tests/emulator/failure.h"

namespace flashattn::emulator {
namespace {

int64_t number(const char* variable, int64_t usual) {
  const std::string text = hip::environment(variable);
  if (text.empty()) return usual;
  int64_t value = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < 0) {
    throw Failure{hip::kInvalidValue,
                  std::string(variable) + " is '" + text + "'; expected a whole number"};
  }
  return value;
}

std::vector<std::string> gpus() {
  const std::string text = hip::environment("FLASHATTN_EMULATOR_GPUS");
  if (text == "none") return {};
  std::istringstream list(text.empty() ? "gfx942:sramecc+:xnack-" : text);
  std::vector<std::string> names;
  for (std::string name; std::getline(list, name, ',');) names.push_back(name);
  return names;
}

}  // namespace

const Settings& settings() {
  static const auto* const chosen =
      new Settings{gpus(), static_cast<uint64_t>(number("FLASHATTN_EMULATOR_SEED", 0)),
                   number("FLASHATTN_EMULATOR_WORK_LIMIT", INT64_MAX)};
  return *chosen;
}

}  // namespace flashattn::emulator
