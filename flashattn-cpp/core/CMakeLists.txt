add_library(flashattn SHARED
  abi.cpp append.cpp arguments.cpp attention.cpp attention_inputs.cpp backends.cpp backward.cpp
  blocks.cpp cache.cpp copy.cpp devices.cpp eight_bit.cpp event.cpp latent.cpp prepared_mask.cpp quantize.cpp
  selection.cpp softmax.cpp stream.cpp tensor.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(flashattn PRIVATE drivers.cpp)
else()
  target_sources(flashattn PRIVATE no_drivers.cpp)
endif()
if(WIN32)
  set_target_properties(flashattn PROPERTIES PREFIX "")
  target_compile_definitions(flashattn PRIVATE "FLASHATTN_API=__declspec(dllexport)")
  # GCC holds formats against the old msvcrt's printf, which lacks %zu. The UCRT's has it.
  target_compile_options(flashattn PRIVATE -Wno-format)
else()
  target_compile_definitions(flashattn PRIVATE
    "FLASHATTN_API=__attribute__((visibility(\"default\")))")
endif()
target_link_libraries(flashattn PRIVATE flashattn_cpu Threads::Threads ${CMAKE_DL_LIBS})
flashattn_install_library(flashattn)
