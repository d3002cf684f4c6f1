# Defines flashattn_cuda_plugin, which builds an NVIDIA plug-in from gpu/kernels, this folder
# and its own sources.

include(${PROJECT_SOURCE_DIR}/gpu/kernels/sources.cmake)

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

# Adds to `list` a file that instantiates launch_<kernel> of `header` for each of the configurations
# after it. `header` lies in a folder of its kernel's, under that of its namespace. Such files
# compile side by side, and are cached apart.
function(flashattn_instantiate list name header kernel)
  string(TOLOWER ${kernel} function)
  get_filename_component(header ${header} ABSOLUTE)
  file(RELATIVE_PATH header ${PROJECT_SOURCE_DIR} ${header})
  string(REGEX REPLACE "/[^/]+/[^/]+$" "" folder ${header})
  string(REPLACE / :: scope ${folder})
  set(text "#include \"${header}\"\nnamespace flashattn::${scope} {\n")
  foreach(arguments IN LISTS ARGN)
    string(APPEND text "template void launch_${function}<${kernel}Config<"
      "${arguments}>>(const Queue&, const ${kernel}Params&);\n")
  endforeach()
  set(file ${CMAKE_CURRENT_BINARY_DIR}/${function}_${name}.cu)
  file(CONFIGURE OUTPUT ${file} CONTENT "${text}}\n")
  set(${list} ${${list}} ${file} PARENT_SCOPE)
endfunction()

function(flashattn_cuda_plugin target)
  cmake_parse_arguments(PARSE_ARGV 1 PLUGIN "" "" "GENCODE;SOURCES")
  set(shared backward/bias_gradient.cu backward/magnitudes.cu backward/refine.cu
    chunk/chunk.cu chunk/merge.cu chunk/plan.cu decode/decode.cu gather/copy.cu
    gather/gather.cu probs.cu regroup/backward.cu regroup/forward.cu regroup/pairs.cu
    runtime.cu selection/tiles.cu short/cut.cu short/short.cu
    survey/documents.cu survey/seen.cu survey/survey.cu survey/table.cu
    fp32/backward.cu fp32/decode.cu fp32/forward.cu repack/copy.cu repack/repack.cu
    wide/wide.cu wide/backward/backward.cu wide/backward/gradients.cu wide/backward/scores.cu)
  list(TRANSFORM shared PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  foreach(type Bf16 Fp16 Uint8 Uint4x2 E4m3 E5m2)  # each with kDecodeHeadSizes
    flashattn_instantiate(shared ${type} ../decode/kernel.cuh Decode
      "Type::k${type}, 64" "Type::k${type}, 128" "Type::k${type}, 256")
  endforeach()
  foreach(type Bf16 Fp16)  # each with kWideShapes
    flashattn_instantiate(shared ${type} ../wide/kernel.cuh Wide
      "Type::k${type}, 0" "Type::k${type}, 1" "Type::k${type}, 2")
  endforeach()
  foreach(featured false true)
    set(configurations)
    foreach(size 32 64 128)
      list(APPEND configurations "Type::kBf16, ${size}, ${featured}" "Type::kFp16, ${size}, ${featured}")
    endforeach()
    flashattn_instantiate(shared ${featured} ../short/kernel.cuh Short ${configurations})
  endforeach()
  flashattn_instantiate(shared quantised ../wide/kernel.cuh Wide "Type::kE4m3, 3" "Type::kInt8, 3")
  list(TRANSFORM PLUGIN_GENCODE PREPEND -gencode=)
  add_library(${target} SHARED ${FLASHATTN_GPU_SOURCES} ${shared} ${PLUGIN_SOURCES})
  # --compress-mode=size would take 45% off the plug-ins, but drivers before 550 cannot read it.
  target_compile_options(${target} PRIVATE ${PLUGIN_GENCODE} --expt-relaxed-constexpr
    -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra
    $<$<BOOL:${FLASHATTN_WERROR}>:-Werror=all-warnings>)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})  # for vendor/
  target_link_libraries(${target} PRIVATE ${FLASHATTN_CUTLASS} Threads::Threads ${CMAKE_DL_LIBS})
  flashattn_install_library(${target})
endfunction()
