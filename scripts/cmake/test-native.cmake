# Runs the C++ tests that build-native.cmake has built.
#   cmake [-DPLATFORM=NAME] -P test-native.cmake
cmake_minimum_required(VERSION 3.22)
include("${CMAKE_CURRENT_LIST_DIR}/common.cmake")

if(CROSS)
  message(FATAL_ERROR "Maven cannot run the tests of ${PLATFORM} on ${HOST}. Pass -DskipTests, "
                      "and use scripts/test-platform.")
endif()
file(READ "${TOOLCHAIN_RECORD}" toolchain)
execute_process(
  COMMAND "${CMAKE_CTEST_COMMAND}" --test-dir "${NATIVE_TARGET}/build-${toolchain}"
          --build-config Release --output-on-failure --no-tests=error
  COMMAND_ERROR_IS_FATAL ANY)
