# Tests of the index arithmetic in common/, which GPU kernels rely on. Run them with ctest.
add_executable(flashattn_common_test
  main.cpp latent_test.cpp numbers_test.cpp sequence_test.cpp split_test.cpp tiling_test.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(flashattn_common_test PRIVATE -static-libstdc++ -static-libgcc)
elseif(MINGW)
  target_link_options(flashattn_common_test PRIVATE -static)
endif()
add_test(NAME common COMMAND flashattn_common_test)

# The core finds the mock by its name, since the test has already loaded it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(flashattn_mock_driver SHARED mock_driver.cpp)
  set_target_properties(flashattn_mock_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
  add_executable(flashattn_probe_test probe_test.cpp)
  target_link_libraries(flashattn_probe_test PRIVATE flashattn flashattn_mock_driver)
  target_link_options(flashattn_probe_test PRIVATE -static-libstdc++ -static-libgcc)
  add_test(NAME probe COMMAND flashattn_probe_test)
endif()
