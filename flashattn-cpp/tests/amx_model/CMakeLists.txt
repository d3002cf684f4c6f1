# The whole library, with a model of AMX in place of the instructions. It defines all that
# flashattn_amx does, so the linker takes nothing from that. See docs/testing.md.
add_library(flashattn_amx_model SHARED kernels.cpp model.cpp $<TARGET_OBJECTS:flashattn>)
target_link_libraries(flashattn_amx_model PRIVATE flashattn_cpu Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(flashattn_amx_model PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map LINKER:-z,nodelete LINKER:-z,defs)
target_compile_options(flashattn_amx_model PRIVATE ${FLASHATTN_AVX512_OPTIONS})
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -O1)
install(FILES $<TARGET_FILE:flashattn_amx_model> DESTINATION amx-model)
