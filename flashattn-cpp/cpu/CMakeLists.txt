# The CPU back end. Each file in targets/ compiles the headers of kernel/ for one instruction set.
add_library(flashattn_cpu OBJECT
  append.cpp attention.cpp backend.cpp backward.cpp cohort.cpp copy.cpp decode.cpp forward.cpp
  merge.cpp padding.cpp processor.cpp quantize.cpp quota.cpp select.cpp shared_prefix.cpp
  softmax.cpp softmax_matmul.cpp summarize.cpp thread_pool.cpp targets/portable.cpp)
target_link_libraries(flashattn_cpu PUBLIC Threads::Threads)
target_compile_options(flashattn_cpu PRIVATE -ffp-contract=fast -fno-math-errno)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC spills wide vectors with aligned moves, but Windows aligns the stack to 16 bytes only.
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_bf16 ${avx512} -mavx512bf16)
  foreach(target avx2 avx512 avx512_bf16)
    target_sources(flashattn_cpu PRIVATE targets/${target}.cpp)
    set_source_files_properties(targets/${target}.cpp PROPERTIES COMPILE_OPTIONS "${${target}}")
  endforeach()
  target_compile_definitions(flashattn_cpu PRIVATE FA_CPU_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(flashattn_cpu PRIVATE targets/neon.cpp)
  target_compile_definitions(flashattn_cpu PRIVATE FA_CPU_ARM64)
endif()
