# The fuzzer of the C ABI, which scripts/fuzz builds with the sanitisers.
add_executable(flashattn_fuzz EXCLUDE_FROM_ALL
  attention.cpp caches.cpp call.cpp main.cpp rows.cpp sequences.cpp tensors.cpp)
# The sanitisers see what the model of AMX accesses, but not what its instructions do.
set(library flashattn)
if(TARGET flashattn_amx_model)
  set(library flashattn_amx_model)
endif()
target_link_libraries(flashattn_fuzz PRIVATE ${library})

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  # The library then keeps its symbols, and takes its allocator and its checks from the program.
  set_target_properties(flashattn ${library} PROPERTIES LINK_OPTIONS "")

  # With a check at each access, kernels that are inlined and unrolled take very long to compile.
  set(not_inlined -Dalways_inline= "SHELL:-mllvm -pragma-unroll-threshold=1" -Wno-pass-failed)
  target_compile_options(flashattn_cpu PRIVATE ${not_inlined})
  if(TARGET flashattn_amx_model)
    target_compile_options(flashattn_amx_model PRIVATE ${not_inlined})
    target_compile_options(flashattn_amx PRIVATE ${not_inlined} -O0 -fno-sanitize=all)  # never linked
  endif()

  # No time is spent on kernels that this processor cannot run.
  file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
  foreach(target avx512 avx512_bf16)
    if(NOT features MATCHES " ${target}")
      set_property(SOURCE ${PROJECT_SOURCE_DIR}/cpu/targets/${target}.cpp
        TARGET_DIRECTORY flashattn_cpu APPEND PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
    endif()
  endforeach()
endif()
