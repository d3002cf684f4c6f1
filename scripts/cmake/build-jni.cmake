# Compiles the JNI code that JavaCPP wrote, then lays out the content of each classifier jar in
# flashattn-presets/target/native.
#   cmake -DJAVA_HOME=FOLDER [-DPLATFORM=NAME] -P build-jni.cmake
cmake_minimum_required(VERSION 3.22)
include("${CMAKE_CURRENT_LIST_DIR}/common.cmake")

toolchain_of_c_library(toolchain)
set(generated "${ROOT}/flashattn-presets/target/jni/generated")
set(work "${ROOT}/flashattn-presets/${TARGET_FOLDER}/jni")
set(native "${ROOT}/flashattn-presets/target/native")

# JavaCPP rewrites its output on every run. These copies change only when their content does.
foreach(source jnijavacpp.cpp jniFlashAttn.cpp)
  configure_file("${generated}/${source}" "${work}/src/${source}" COPYONLY)
endforeach()
build_project(${toolchain} "${ROOT}/flashattn-presets" "${work}" "${work}/install"
  "JAVA_HOME=${JAVA_HOME}" "JNI_SOURCES=${work}/src" "FLASHATTN_PREFIX=${NATIVE_INSTALL}")

# What was built for other platforms stays.
file(GLOB earlier "${native}/*/org/flashattn/peer/${PLATFORM}*")
foreach(folder IN LISTS earlier)
  file(REMOVE_RECURSE "${folder}")
endforeach()
library_file(core flashattn)
library_file(jni jniFlashAttn)
file(COPY "${NATIVE_INSTALL}/lib/${core}" "${work}/install/lib/${jni}"
  DESTINATION "${native}/core/org/flashattn/peer/${PLATFORM}")
foreach(plugin IN LISTS PLUGINS)
  set(library "${NATIVE_INSTALL}/lib/libflashattn_${plugin}.so")
  file(MAKE_DIRECTORY "${native}/${plugin}")
  if(EXISTS "${library}")
    file(COPY "${library}" DESTINATION "${native}/${plugin}/org/flashattn/peer/${PLATFORM}-${plugin}")
  endif()
endforeach()
