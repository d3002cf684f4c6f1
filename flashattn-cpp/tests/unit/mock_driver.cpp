#include "tests/unit/mock_driver.h"

#include <cstddef>
#include <cstdio>

namespace {

constexpr int kMajorAttribute = 75;

int card_architecture = 0;
int card_driver = 0;

template <class T>
int answer(T* result, T value) {
  *result = value;
  return 0;
}

}  // namespace

void pretend_card(int architecture, int driver_version) {
  card_architecture = architecture;
  card_driver = driver_version;
}

// NOLINTBEGIN(readability-identifier-naming): these are the driver's names
extern "C" {

int cuInit(unsigned /*flags*/) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, card_driver); }
int cuDeviceGetCount(int* count) { return answer(count, 1); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDeviceTotalMem_v2(size_t* bytes, int /*device*/) { return answer(bytes, size_t{1} << 30); }

int cuDeviceGetName(char* name, int size, int /*device*/) {
  return std::snprintf(name, size, "Mock") > 0 ? 0 : 1;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  return answer(value,
                attribute == kMajorAttribute ? card_architecture / 10 : card_architecture % 10);
}
}
// NOLINTEND(readability-identifier-naming)
