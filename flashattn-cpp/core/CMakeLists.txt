add_library(flashattn SHARED
  abi.cpp append.cpp arguments.cpp attention.cpp attention_inputs.cpp backends.cpp backward.cpp
  blocks.cpp cache.cpp copy.cpp devices.cpp eight_bit.cpp latent.cpp quantize.cpp
  selection.cpp softmax.cpp stream.cpp tensor.cpp)
target_compile_definitions(flashattn PRIVATE
  "FLASHATTN_API=__attribute__((visibility(\"default\")))")
target_link_libraries(flashattn PRIVATE flashattn_cpu Threads::Threads ${CMAKE_DL_LIBS})
flashattn_install_library(flashattn)
