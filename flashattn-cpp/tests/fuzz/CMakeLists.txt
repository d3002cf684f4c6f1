# The fuzzer of the C ABI, which scripts/fuzz builds with the sanitisers.
add_executable(flashattn_fuzz EXCLUDE_FROM_ALL
  attention.cpp caches.cpp call.cpp main.cpp rows.cpp sequences.cpp tensors.cpp)
target_link_libraries(flashattn_fuzz PRIVATE flashattn)

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  # The library then keeps its symbols, and takes its allocator and its checks from the program.
  set_target_properties(flashattn PROPERTIES LINK_OPTIONS "")

  # With a check at each access, kernels that are inlined and unrolled take very long to compile.
  target_compile_options(flashattn_cpu PRIVATE
    -Dalways_inline= "SHELL:-mllvm -pragma-unroll-threshold=1" -Wno-pass-failed)

  # No time is spent on kernels that this processor cannot run.
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  foreach(target avx512 avx512_bf16)
    if(NOT features MATCHES " ${target}")
      set_property(SOURCE ${PROJECT_SOURCE_DIR}/cpu/targets/${target}.cpp
        TARGET_DIRECTORY flashattn_cpu APPEND PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
    endif()
  endforeach()
endif()
