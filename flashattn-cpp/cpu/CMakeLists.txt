# The CPU back end. Each file in targets/ compiles the headers of kernel/ for one instruction set.
add_library(flashattn_cpu OBJECT
  append.cpp attention.cpp backend.cpp backward.cpp cohort.cpp copy.cpp decode.cpp forward.cpp
  merge.cpp padding.cpp processor.cpp quantize.cpp quota.cpp runs.cpp select.cpp
  shared_prefix.cpp softmax.cpp softmax_matmul.cpp summarize.cpp thread_pool.cpp
  targets/portable.cpp)
target_link_libraries(flashattn_cpu PUBLIC Threads::Threads)
set(arithmetic -ffp-contract=fast -fno-math-errno)
target_compile_options(flashattn_cpu PRIVATE ${arithmetic})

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

  # A library of its own, so that the tests can link their model of AMX in its place.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 FLASHATTN_COMPILES_AMX)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND FLASHATTN_COMPILES_AMX)
    add_library(flashattn_amx STATIC amx_support.cpp targets/amx.cpp)
    set_source_files_properties(targets/amx.cpp PROPERTIES
      COMPILE_OPTIONS "${arithmetic};${avx512_bf16}")
    target_link_libraries(flashattn_cpu INTERFACE flashattn_amx)
    target_compile_definitions(flashattn_cpu PRIVATE FA_CPU_AMX)
    set(FLASHATTN_AVX512_OPTIONS ${arithmetic} ${avx512} PARENT_SCOPE)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(flashattn_cpu PRIVATE targets/neon.cpp)
  target_compile_definitions(flashattn_cpu PRIVATE FA_CPU_ARM64)
endif()
