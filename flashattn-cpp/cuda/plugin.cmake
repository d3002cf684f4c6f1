# Defines flashattn_cuda_plugin, which builds an NVIDIA plug-in from cuda/ and its own sources.

# Each plug-in names its architectures itself.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}; the plug-ins need 12.5 or later")
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(NvidiaCutlass 4.3 CONFIG QUIET)
if(NvidiaCutlass_FOUND)
  set(FLASHATTN_CUTLASS nvidia::cutlass::cutlass)
else()
  include(FetchContent)
  # Only the headers are used: SOURCE_SUBDIR keeps CUTLASS's own build out of this one.
  FetchContent_Declare(cutlass GIT_REPOSITORY https://github.com/NVIDIA/cutlass.git GIT_TAG v4.3.5
    GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(cutlass)
  add_library(flashattn_cutlass INTERFACE)
  target_include_directories(flashattn_cutlass SYSTEM INTERFACE ${cutlass_SOURCE_DIR}/include)
  set(FLASHATTN_CUTLASS flashattn_cutlass)
endif()

function(flashattn_cuda_plugin target)
  cmake_parse_arguments(PARSE_ARGV 1 PLUGIN "" "" "GENCODE;SOURCES")
  set(shared copy.cu general.cu runtime.cu schedule.cu)
  list(TRANSFORM shared PREPEND ${PROJECT_SOURCE_DIR}/cuda/)
  list(TRANSFORM PLUGIN_GENCODE PREPEND -gencode=)
  add_library(${target} SHARED ${shared} ${PLUGIN_SOURCES})
  target_compile_options(${target} PRIVATE ${PLUGIN_GENCODE} --expt-relaxed-constexpr
    -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${FLASHATTN_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(${target} PRIVATE ${FLASHATTN_CUTLASS} Threads::Threads ${CMAKE_DL_LIBS})
  flashattn_install_library(${target})
endfunction()
