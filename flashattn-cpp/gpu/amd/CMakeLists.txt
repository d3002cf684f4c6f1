include(clang.cmake)
include(${PROJECT_SOURCE_DIR}/gpu/kernels/sources.cmake)

set(kernels probs.cu mfma/decode.cu mfma/forward.cu mfma/latent.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(APPEND kernels ${FLASHATTN_GPU_SOURCES})

# For the tests, which compile the kernels again for their emulator.
set(FLASHATTN_AMD_KERNELS ${kernels} PARENT_SCOPE)
set(FLASHATTN_HIP_OPTIONS ${FLASHATTN_HIP_OPTIONS} PARENT_SCOPE)

flashattn_clang_objects(objects plugin SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/plugin.cu ${kernels}
  OPTIONS ${FLASHATTN_HIP_OPTIONS} -O3)
add_library(flashattn_rocm_runtime OBJECT kernels.cpp runtime.cpp)
target_link_libraries(flashattn_rocm_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
add_library(flashattn_rocm SHARED ${objects})
target_link_libraries(flashattn_rocm PRIVATE flashattn_rocm_runtime)
flashattn_install_library(flashattn_rocm)
