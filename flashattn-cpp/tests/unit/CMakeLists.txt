# The router, the CPU's append and quota, and the index arithmetic in common/ that GPU kernels rely on.
flashattn_test(common LIBRARIES flashattn_cpu SOURCES append_test.cpp features_test.cpp latent_test.cpp
  numbers_test.cpp quota_test.cpp route_test.cpp sequence_test.cpp split_test.cpp tiling_test.cpp)

# The core finds the mock by its name, since the test has already loaded it.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(flashattn_mock_driver SHARED mock_driver.cpp)
  set_target_properties(flashattn_mock_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
  flashattn_test(probe SOURCES probe_test.cpp LIBRARIES flashattn flashattn_mock_driver)
endif()
