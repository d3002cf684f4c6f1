# Tests of the emulator, and of the plug-in's host side on it. Run them with ctest.

set(faulty ${CMAKE_CURRENT_SOURCE_DIR}/faulty.cu)
flashattn_emulator(flashattn_faulty_emulator ${faulty})
flashattn_clang_objects(objects faulty SOURCES ${faulty} OPTIONS ${FLASHATTN_HIP_OPTIONS} -O3)
add_executable(flashattn_emulator_test emulator_test.cpp ${objects})
target_link_libraries(flashattn_emulator_test PRIVATE flashattn_rocm_runtime)
add_test(NAME emulator COMMAND ${CMAKE_COMMAND} -E env
  FLASHATTN_HIP_LIBRARY=$<TARGET_FILE:flashattn_faulty_emulator>
  FLASHATTN_EMULATOR_WORK_LIMIT=1000000 $<TARGET_FILE:flashattn_emulator_test>)

list(GET FLASHATTN_ROCM_ARCHITECTURES 0 first)
list(GET FLASHATTN_ROCM_ARCHITECTURES -1 last)
add_executable(flashattn_rocm_test plugin_test.cpp)
target_link_libraries(flashattn_rocm_test PRIVATE flashattn ${CMAKE_DL_LIBS})
add_test(NAME rocm COMMAND ${CMAKE_COMMAND} -E env
  FLASHATTN_HIP_LIBRARY=$<TARGET_FILE:flashattn_emulator>
  FLASHATTN_EMULATOR_GPUS=${first}:sramecc+:xnack-,${last},gfx1100
  $<TARGET_FILE:flashattn_rocm_test> $<TARGET_FILE:flashattn_rocm>)

foreach(test flashattn_emulator_test flashattn_rocm_test)
  target_link_options(${test} PRIVATE -static-libstdc++ -static-libgcc)
endforeach()
