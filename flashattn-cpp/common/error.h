// Host code fails by throwing Error; `guarded` turns that into a status at a library's edge.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>
#include <new>

#include "flashattn.h"

namespace flashattn {

struct Error {
  int32_t status;
  flashattn_error cause;
};

[[noreturn]] __attribute__((format(printf, 2, 3), cold)) inline void fail(int32_t status,
                                                                          const char* format, ...) {
  Error error{status, {}};
  va_list values;
  va_start(values, format);
  (void)std::vsnprintf(error.cause.message, sizeof error.cause.message, format, values);
  va_end(values);
  throw error;
}

template <class Body>
int32_t guarded(flashattn_error* cause, const Body& body) noexcept {
  const auto report = [cause](int32_t status, const char* message) {
    if (cause != nullptr) (void)std::snprintf(cause->message, sizeof cause->message, "%s", message);
    return status;
  };
  try {
    body();
    return FLASHATTN_OK;
  } catch (const Error& error) {
    return report(error.status, error.cause.message);
  } catch (const std::bad_alloc&) {
    return report(FLASHATTN_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(FLASHATTN_FAILURE, error.what());
  }
}

}  // namespace flashattn

// Refuses an argument unless `condition` holds. The message's arguments are evaluated only then.
#define FA_REQUIRE(condition, ...) \
  ((condition) ? (void)0 : ::flashattn::fail(FLASHATTN_INVALID_ARGUMENT, __VA_ARGS__))
