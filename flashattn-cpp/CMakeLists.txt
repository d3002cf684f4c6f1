cmake_minimum_required(VERSION 3.20)
project(flashattn LANGUAGES CXX)

set(FLASHATTN_BACKENDS "" CACHE STRING "The GPU plug-ins to build, as a list: sm80, sm90, rocm")
set(FLASHATTN_SM80_CODE "80,120" CACHE STRING "The architectures that sm80 has machine code for")
option(FLASHATTN_RACECHECK "Make all lanes arrive at sm90's barriers, for racecheck" OFF)
option(FLASHATTN_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
if(FLASHATTN_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
find_package(Threads REQUIRED)

# Installs a library that exports only flashattn_* and brings its own C++ runtime, so that it loads
# beside whatever else is in the process. It is never unloaded, since it may own threads.
function(flashattn_install_library target)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc -s
      LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map LINKER:--gc-sections
      LINKER:-z,nodelete LINKER:-z,defs)
  elseif(MINGW)
    target_link_options(${target} PRIVATE -static -s LINKER:--gc-sections)
  elseif(APPLE)  # whose C++ runtime is part of the system
    target_link_options(${target} PRIVATE "LINKER:-exported_symbol,_flashattn_*" LINKER:-dead_strip)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION lib RUNTIME DESTINATION lib ARCHIVE DESTINATION lib)
endfunction()

add_subdirectory(cpu)
add_subdirectory(core)
install(FILES include/flashattn.h DESTINATION include)

foreach(backend IN LISTS FLASHATTN_BACKENDS)
  if(NOT backend MATCHES "^(sm80|sm90|rocm)$")
    message(FATAL_ERROR "FLASHATTN_BACKENDS names '${backend}'; expected sm80, sm90 or rocm")
  endif()
endforeach()
if(FLASHATTN_BACKENDS MATCHES "sm[89]0")
  include(gpu/nvidia/plugin.cmake)
endif()
foreach(folder nvidia/sm80 nvidia/sm90)
  get_filename_component(backend ${folder} NAME)
  if(backend IN_LIST FLASHATTN_BACKENDS)
    add_subdirectory(gpu/${folder})
  endif()
endforeach()
if(rocm IN_LIST FLASHATTN_BACKENDS)
  add_subdirectory(gpu/amd)
endif()

enable_testing()
add_subdirectory(tests)
