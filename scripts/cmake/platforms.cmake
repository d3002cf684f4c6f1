# The platforms that there are jars for. PLATFORM names the one to build; the default is the host's.
set(PLATFORMS linux-x86_64 linux-arm64 windows-x86_64 macosx-arm64)

# For each: its plug-ins, the file name of a library, and the triple and the subdirectory by which
# conda-forge knows it. Those with a SYSTEM can also be built on linux-x86_64.
set(linux-x86_64_PLUGINS sm80 sm90 rocm)
set(linux-x86_64_LIBRARY lib@.so)
set(linux-x86_64_TRIPLE x86_64-conda-linux-gnu)
set(linux-x86_64_SUBDIR linux-64)

set(linux-arm64_PLUGINS sm90)
set(linux-arm64_LIBRARY lib@.so)
set(linux-arm64_TRIPLE aarch64-conda-linux-gnu)
set(linux-arm64_SUBDIR linux-aarch64)
set(linux-arm64_SYSTEM CMAKE_SYSTEM_NAME=Linux CMAKE_SYSTEM_PROCESSOR=aarch64)

set(windows-x86_64_LIBRARY @.dll)
set(windows-x86_64_TRIPLE x86_64-w64-mingw32)
set(windows-x86_64_SUBDIR win-64)
set(windows-x86_64_SYSTEM CMAKE_SYSTEM_NAME=Windows CMAKE_SYSTEM_PROCESSOR=AMD64)

set(macosx-arm64_LIBRARY lib@.dylib)

cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
string(TOLOWER "${CMAKE_HOST_SYSTEM_NAME}-${processor}" HOST)
string(REPLACE darwin macosx HOST "${HOST}")
string(REPLACE aarch64 arm64 HOST "${HOST}")
if(NOT PLATFORM)
  set(PLATFORM "${HOST}")
endif()

if(CMAKE_HOST_WIN32)
  message(FATAL_ERROR "The jar of windows-x86_64 is built on linux-x86_64. See docs/building.md.")
elseif(NOT PLATFORM IN_LIST PLATFORMS)
  list(JOIN PLATFORMS ", " known)
  message(FATAL_ERROR "flashattn.platform is '${PLATFORM}'; expected one of: ${known}")
elseif(PLATFORM STREQUAL HOST)
  set(CROSS FALSE)
elseif(HOST STREQUAL "linux-x86_64" AND ${PLATFORM}_SYSTEM)
  set(CROSS TRUE)
else()
  message(FATAL_ERROR "${PLATFORM} cannot be built on ${HOST}. See docs/building.md.")
endif()

function(library_file result name)
  string(REPLACE @ ${name} file "${${PLATFORM}_LIBRARY}")
  set(${result} "${file}" PARENT_SCOPE)
endfunction()
