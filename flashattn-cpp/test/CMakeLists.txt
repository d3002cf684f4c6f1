# Tests of the index arithmetic in common/, which GPU kernels rely on. Run them with ctest.
add_executable(flashattn_common_test
  main.cpp latent_test.cpp numbers_test.cpp sequence_test.cpp split_test.cpp tiling_test.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(flashattn_common_test PRIVATE -static-libstdc++ -static-libgcc)
elseif(MINGW)
  target_link_options(flashattn_common_test PRIVATE -static)
endif()
add_test(NAME common COMMAND flashattn_common_test)
