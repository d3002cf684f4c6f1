# Tests of the emulator, and of the plug-in's host side on it.

set(faulty ${CMAKE_CURRENT_SOURCE_DIR}/faulty.cu)
flashattn_emulator(flashattn_faulty_emulator ${faulty})
flashattn_clang_objects(objects faulty SOURCES ${faulty} OPTIONS ${FLASHATTN_HIP_OPTIONS} -O3)
flashattn_test(emulator SOURCES emulator_test.cpp ${objects} LIBRARIES flashattn_rocm_runtime
  ENVIRONMENT FLASHATTN_HIP_LIBRARY=$<TARGET_FILE:flashattn_faulty_emulator>
    FLASHATTN_EMULATOR_WORK_LIMIT=1000000)

list(GET FLASHATTN_ROCM_ARCHITECTURES 0 first)
list(GET FLASHATTN_ROCM_ARCHITECTURES -1 last)
flashattn_test(rocm SOURCES plugin_test.cpp LIBRARIES flashattn ${CMAKE_DL_LIBS}
  ENVIRONMENT FLASHATTN_HIP_LIBRARY=$<TARGET_FILE:flashattn_emulator>
    FLASHATTN_EMULATOR_GPUS=${first}:sramecc+:xnack-,${last},gfx1100)
target_compile_definitions(flashattn_rocm_test PRIVATE
  FA_ROCM_PLUGIN="$<TARGET_FILE:flashattn_rocm>")
