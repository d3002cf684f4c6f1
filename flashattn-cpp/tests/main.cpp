// The main function of every test program.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include "common/error.h"

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
REGISTER_EXCEPTION_TRANSLATOR(const flashattn::Error& error) { return error.cause.message; }
