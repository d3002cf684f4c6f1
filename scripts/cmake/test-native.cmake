# Runs the C++ tests that build-native.cmake has built.
#   cmake -P test-native.cmake
cmake_minimum_required(VERSION 3.22)
include("${CMAKE_CURRENT_LIST_DIR}/common.cmake")

file(READ "${TOOLCHAIN_RECORD}" toolchain)
execute_process(
  COMMAND "${CMAKE_CTEST_COMMAND}" --test-dir "${ROOT}/flashattn-cpp/target/build-${toolchain}"
          --build-config Release --output-on-failure --no-tests=error
  COMMAND_ERROR_IS_FATAL ANY)
