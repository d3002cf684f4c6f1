# A stand-in for libamdhip64 that runs the plug-in's kernels on the host. It is for tests, and is
# installed apart from the libraries that go into jars.

set(as_for_the_gpu -DFLASHATTN_EMULATED -D__gfx942__ -include ${CMAKE_CURRENT_SOURCE_DIR}/dialect.h
  -fconvergent-functions -ffp-contract=fast-honor-pragmas -fno-math-errno -Wno-pass-failed)
# Calls checks.cpp before every access. With this scale, an access counts as aligned only if it is.
set(checked -fsanitize=kernel-address,integer-divide-by-zero
  -fsanitize-trap=integer-divide-by-zero -ftrap-function=flashattn_divided_by_zero)
foreach(option instrumentation-with-call-threshold=0 kernel-mem-intrinsic-prefix mapping-scale=5
    stack=0 globals=0 opt-globals=0 opt-same-temp=0 redzone-byval-args=0)
  list(APPEND checked -mllvm=-asan-${option})
endforeach()
set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mlzcnt)
set(FLASHATTN_EMULATED_OPTIONS -x c++ -O2 ${avx2} ${as_for_the_gpu} ${checked} -ffunction-sections
  -fdata-sections -fno-omit-frame-pointer -Werror=frame-larger-than -Wframe-larger-than=49152
  CACHE INTERNAL "")

add_library(flashattn_emulator_parts OBJECT checks.cpp code_object.cpp grid.cpp hip.cpp image.cpp
  java.cpp lds.cpp memory.cpp settings.cpp streams.cpp wave.cpp)
target_compile_options(flashattn_emulator_parts PRIVATE ${avx2} -fno-strict-aliasing
  -fcf-protection=none)

# Builds an emulator that holds the kernels of the given sources.
function(flashattn_emulator target)
  flashattn_clang_objects(objects ${target} SOURCES ${ARGN} OPTIONS ${FLASHATTN_EMULATED_OPTIONS})
  add_library(${target} SHARED ${objects})
  target_link_libraries(${target} PRIVATE flashattn_emulator_parts Threads::Threads
    ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections
    LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map LINKER:-z,nodelete
    LINKER:-z,defs LINKER:-z,now)
endfunction()

flashattn_emulator(flashattn_emulator ${FLASHATTN_AMD_KERNELS})
# As a file, because it reads its own symbols, which installing a target may strip.
install(FILES $<TARGET_FILE:flashattn_emulator> DESTINATION emulator)
