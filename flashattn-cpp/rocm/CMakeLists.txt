include(clang.cmake)
include(${PROJECT_SOURCE_DIR}/gpu/sources.cmake)

set(kernels probs.cu mfma/decode.cu mfma/forward.cu mfma/latent.cu)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(APPEND kernels ${FLASHATTN_GPU_SOURCES})

flashattn_clang_objects(objects plugin SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/plugin.cu ${kernels}
  OPTIONS ${FLASHATTN_HIP_OPTIONS} -O3)
add_library(flashattn_rocm_runtime OBJECT kernels.cpp runtime.cpp)
target_link_libraries(flashattn_rocm_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
add_library(flashattn_rocm SHARED ${objects})
target_link_libraries(flashattn_rocm PRIVATE flashattn_rocm_runtime)
flashattn_install_library(flashattn_rocm)

add_subdirectory(emulator)
add_subdirectory(test)
