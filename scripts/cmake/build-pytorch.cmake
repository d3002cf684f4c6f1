# Builds the library of flashattn-pytorch, which is for Linux alone. The jar's content is laid out
# in integrations/pytorch/target/native, and what Python needs in target/python beside it.
#   cmake -DJAVA_HOME=FOLDER -DWERROR=ON|OFF [-DPLATFORM=NAME] -P build-pytorch.cmake
cmake_minimum_required(VERSION 3.22)
include("${CMAKE_CURRENT_LIST_DIR}/common.cmake")

if(NOT PLATFORM MATCHES "^linux-")
  return()
endif()
toolchain_of_c_library(toolchain)
set(module "${ROOT}/integrations/pytorch")
set(work "${module}/${TARGET_FOLDER}")
# The last setting takes back the pinned toolchain's static libgcc.
build_project(${toolchain} "${module}/src/main/cpp" "${work}" "${work}/install"
  "JAVA_HOME=${JAVA_HOME}" "FLASHATTN_SOURCE=${ROOT}/flashattn-cpp"
  "FLASHATTN_PREFIX=${NATIVE_INSTALL}" "FLASHATTN_WERROR=${WERROR}" "CMAKE_SHARED_LINKER_FLAGS=-s")

set(library "${work}/install/lib/libflashattn_torch.so")
set(packed "${module}/target/native/org/flashattn/pytorch/${PLATFORM}")
file(REMOVE_RECURSE "${packed}" "${work}/python")
file(COPY "${library}" DESTINATION "${packed}")
file(GLOB others "${NATIVE_INSTALL}/lib/libflashattn.so" "${NATIVE_INSTALL}/lib/libflashattn_sm*.so")
file(COPY "${library}" ${others} "${module}/src/main/python/flashtorch.py" DESTINATION "${work}/python")
