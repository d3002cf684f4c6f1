# The JNI library, from the code that JavaCPP generates. Run by scripts/cmake/build-jni.cmake.
cmake_minimum_required(VERSION 3.22)
project(jniFlashAttn LANGUAGES CXX)

# That of the JDK that builds. Linux's jni_md.h gives Windows's sizes too.
string(TOLOWER "${CMAKE_HOST_SYSTEM_NAME}" system)

add_library(jniFlashAttn SHARED "${JNI_SOURCES}/jnijavacpp.cpp" "${JNI_SOURCES}/jniFlashAttn.cpp")
target_compile_features(jniFlashAttn PRIVATE cxx_std_17)
target_include_directories(jniFlashAttn PRIVATE
  "${PROJECT_SOURCE_DIR}/../flashattn-cpp/include"
  "${JAVA_HOME}/include"
  "${JAVA_HOME}/include/${system}")
find_library(core flashattn PATHS "${FLASHATTN_PREFIX}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(jniFlashAttn PRIVATE "${core}")

if(WIN32)
  target_compile_definitions(jniFlashAttn PRIVATE "JNIEXPORT=__declspec(dllexport)")
  target_link_libraries(jniFlashAttn PRIVATE psapi)
  target_link_options(jniFlashAttn PRIVATE -static)
  set_target_properties(jniFlashAttn PROPERTIES PREFIX "")
elseif(APPLE)
  target_link_options(jniFlashAttn PRIVATE
    "LINKER:-exported_symbol,_Java_*" "LINKER:-exported_symbol,_JNI_On*")
  set_target_properties(jniFlashAttn PROPERTIES INSTALL_RPATH "@loader_path")
else()
  target_link_libraries(jniFlashAttn PRIVATE pthread ${CMAKE_DL_LIBS})
  target_link_options(jniFlashAttn PRIVATE
    "LINKER:--no-undefined" "LINKER:--version-script=${PROJECT_SOURCE_DIR}/jni.map")
  set_target_properties(jniFlashAttn PROPERTIES INSTALL_RPATH "$ORIGIN")
endif()

install(TARGETS jniFlashAttn LIBRARY DESTINATION lib RUNTIME DESTINATION lib)
