# Finds a clang that compiles for AMD GPUs, and defines flashattn_clang_objects. CMake's own support
# for HIP needs ROCm, and the rest of the project may have another compiler.

set(FLASHATTN_ROCM_ARCHITECTURES gfx90a gfx942 gfx950 CACHE STRING "What the ROCm plug-in serves")
list(TRANSFORM FLASHATTN_ROCM_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
# Version 5 is the newest that all releases of HIP 6 load.
set(FLASHATTN_HIP_OPTIONS -x hip -nogpuinc -nogpulib ${architectures} -mcode-object-version=5
  --no-offload-new-driver)

find_program(FLASHATTN_CLANG NAMES clang++ clang++-22 clang++-21 clang++-20
  PATHS $ENV{ROCM_PATH}/llvm/bin /opt/rocm/llvm/bin DOC "The clang++ for the ROCm plug-in")
if(NOT FLASHATTN_CLANG STREQUAL FLASHATTN_TESTED_CLANG)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.cu)
  file(WRITE ${probe} "#include \"gpu/amd/dialect.h\"\n__global__ void probe() {}\n")
  execute_process(COMMAND ${FLASHATTN_CLANG} ${FLASHATTN_HIP_OPTIONS} -I${PROJECT_SOURCE_DIR}
    -c ${probe} -o ${probe}.o RESULT_VARIABLE status ERROR_VARIABLE log)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The rocm plug-in needs clang++ 20 or later with its AMDGPU target, "
      "clang-offload-bundler and lld. Name one in FLASHATTN_CLANG, or use the pinned toolchain. "
      "${FLASHATTN_CLANG} gave: ${status}\n${log}")
  endif()
  set(FLASHATTN_TESTED_CLANG ${FLASHATTN_CLANG} CACHE INTERNAL "")
endif()

# Compiles sources, given by their full paths, into `folder`, and lists the objects in `result`.
function(flashattn_clang_objects result folder)
  cmake_parse_arguments(PARSE_ARGV 2 CLANG "" "" "SOURCES;OPTIONS")
  set(objects "")
  set(unit "")
  foreach(source IN LISTS CLANG_SOURCES)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REPLACE / _ name ${path})
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${folder}/${name}.o)
    # By default clang derives this identifier from the file's full path.
    if(hip IN_LIST CLANG_OPTIONS)
      string(MAKE_C_IDENTIFIER ${path} identifier)
      set(unit -cuid=${identifier})
    endif()
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${FLASHATTN_CLANG} ${CLANG_OPTIONS} ${unit} -std=c++17
        -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall -Wextra
        $<$<BOOL:${FLASHATTN_WERROR}>:-Werror> -I${PROJECT_SOURCE_DIR}
        -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_FUNCTION_LIST_DIR}
        -include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/dialect.h
        -MD -MF ${object}.d -c ${source} -o ${object}
      COMMENT "Compiling ${path} for ${folder}" COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  set(${result} ${objects} PARENT_SCOPE)
endfunction()
