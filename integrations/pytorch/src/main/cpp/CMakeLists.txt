# libflashattn_torch.so. Run by scripts/cmake/build-pytorch.cmake.
cmake_minimum_required(VERSION 3.22)
project(flashattn_torch LANGUAGES CXX)

add_library(flashattn_torch SHARED
  abi.cpp attention.cpp jni.cpp libtorch.cpp operators.cpp stream.cpp tensor.cpp)
set_target_properties(flashattn_torch PROPERTIES
  CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")
target_compile_options(flashattn_torch PRIVATE -Wall -Wextra -Wshadow
  $<$<BOOL:${FLASHATTN_WERROR}>:-Werror>)
target_include_directories(flashattn_torch PRIVATE "${FLASHATTN_SOURCE}" "${FLASHATTN_SOURCE}/include"
  "${JAVA_HOME}/include" "${JAVA_HOME}/include/linux")

find_package(Threads REQUIRED)
target_link_libraries(flashattn_torch PRIVATE
  "${FLASHATTN_PREFIX}/lib/libflashattn.so" Threads::Threads ${CMAKE_DL_LIBS})
# PyTorch's exceptions pass through our frames, so both need the same unwinder: the shared libgcc.
target_link_options(flashattn_torch PRIVATE -static-libstdc++ -shared-libgcc
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map LINKER:--gc-sections
  LINKER:-z,nodelete LINKER:-z,defs)

install(TARGETS flashattn_torch LIBRARY DESTINATION lib)
