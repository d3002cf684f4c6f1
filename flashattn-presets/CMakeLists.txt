# The JNI library, from the code that JavaCPP generates. Run by scripts/cmake/build-jni.cmake.
cmake_minimum_required(VERSION 3.22)
project(jniFlashAttn LANGUAGES CXX)

string(TOLOWER "${CMAKE_SYSTEM_NAME}" system)

add_library(jniFlashAttn SHARED "${JNI_SOURCES}/jnijavacpp.cpp" "${JNI_SOURCES}/jniFlashAttn.cpp")
target_compile_features(jniFlashAttn PRIVATE cxx_std_17)
target_include_directories(jniFlashAttn PRIVATE
  "${PROJECT_SOURCE_DIR}/../flashattn-cpp/include"
  "${JAVA_HOME}/include"
  "${JAVA_HOME}/include/${system}")
target_link_directories(jniFlashAttn PRIVATE "${FLASHATTN_PREFIX}/lib")
target_link_libraries(jniFlashAttn PRIVATE flashattn pthread ${CMAKE_DL_LIBS})
target_link_options(jniFlashAttn PRIVATE
  "LINKER:--no-undefined" "LINKER:--version-script=${PROJECT_SOURCE_DIR}/jni.map")
set_target_properties(jniFlashAttn PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS jniFlashAttn LIBRARY DESTINATION lib)
