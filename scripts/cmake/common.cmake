# What the builds of the C library and of those that link it share.
include("${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake")
get_filename_component(ROOT "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)

# The platform's plug-ins, and the compute capabilities of the GPUs that get NVIDIA's by default.
set(PLUGINS ${${PLATFORM}_PLUGINS})
set(CUDA_PLUGINS sm80 sm90)
set(sm80_CAPABILITIES "8\\.[0-9]|[1-9][0-9]\\.[0-9]")
set(sm90_CAPABILITIES "9\\.0")

# Where a module's native code is built. Cross builds leave the host's alone.
set(TARGET_FOLDER target)
if(CROSS)
  set(TARGET_FOLDER target/${PLATFORM})
endif()
set(NATIVE_TARGET "${ROOT}/flashattn-cpp/${TARGET_FOLDER}")
set(NATIVE_INSTALL "${NATIVE_TARGET}/install")
# Holds "pinned" or "system": the toolchain that made NATIVE_INSTALL.
set(TOOLCHAIN_RECORD "${NATIVE_TARGET}/toolchain")

function(toolchain_of_c_library result)
  if(NOT EXISTS "${TOOLCHAIN_RECORD}")
    message(FATAL_ERROR "flashattn-cpp has not been built. With Maven's -pl, add -am.")
  endif()
  file(READ "${TOOLCHAIN_RECORD}" toolchain)
  set(${result} "${toolchain}" PARENT_SCOPE)
endfunction()

# Configures and builds a CMake project, and installs it into an emptied prefix. Each toolchain has
# its own build folder under `work`. Further arguments are cache entries, as NAME=VALUE.
function(build_project toolchain source work prefix)
  cmake_parse_arguments(PARSE_ARGV 4 caller "" "" "")
  set(cmake "${CMAKE_COMMAND}")
  set(generator "")
  set(settings CMAKE_BUILD_TYPE=Release CMAKE_EXPORT_COMPILE_COMMANDS=ON
              CMAKE_INSTALL_LIBDIR=lib CMAKE_INSTALL_MESSAGE=NEVER)
  if(toolchain STREQUAL "pinned")
    set(cmake "${PINNED_PREFIX}/bin/cmake")
    set(ENV{PATH} "${PINNED_PREFIX}/bin:$ENV{PATH}")
    set(portable "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL")
    set(generator -GNinja)
    list(APPEND settings
      "CMAKE_PREFIX_PATH=${PINNED_PREFIX}"
      "CMAKE_C_COMPILER=${PINNED_CC}"
      "CMAKE_CXX_COMPILER=${PINNED_CXX}"
      "CMAKE_CUDA_COMPILER=${PINNED_PREFIX}/bin/nvcc"
      "CMAKE_CUDA_HOST_COMPILER=${PINNED_CXX}"
      "CMAKE_SHARED_LINKER_FLAGS=${portable}"
      "CMAKE_MODULE_LINKER_FLAGS=${portable}")
  endif()
  if(CROSS)
    list(APPEND settings ${${PLATFORM}_SYSTEM})
  elseif(CMAKE_HOST_APPLE)
    list(APPEND settings CMAKE_OSX_ARCHITECTURES=arm64 CMAKE_OSX_DEPLOYMENT_TARGET=11.0)
  endif()

  find_program(ccache ccache NO_CACHE)
  if(NOT ccache)
    set(ccache "")
  endif()
  foreach(language C CXX CUDA)
    list(APPEND settings "CMAKE_${language}_COMPILER_LAUNCHER=${ccache}")
  endforeach()
  # Lets checkouts in different folders share their objects.
  set(ENV{CCACHE_BASEDIR} "${ROOT}")

  if(NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
    cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
    set(ENV{CMAKE_BUILD_PARALLEL_LEVEL} "${cores}")
  endif()

  set(build "${work}/build-${toolchain}")
  file(WRITE "${build}/settings.cmake" "")
  foreach(setting IN LISTS settings caller_UNPARSED_ARGUMENTS)
    string(REGEX REPLACE "^([^=]+)=(.*)$" "set(\\1 [[\\2]] CACHE STRING \"\" FORCE)" line "${setting}")
    file(APPEND "${build}/settings.cmake" "${line}\n")
  endforeach()

  file(REMOVE_RECURSE "${prefix}")
  execute_process(
    COMMAND "${cmake}" -S "${source}" -B "${build}" -C "${build}/settings.cmake" ${generator}
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${cmake}" --build "${build}" --config Release COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${cmake}" --install "${build}" --config Release --prefix "${prefix}" --strip
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)

  if(toolchain STREQUAL "pinned")
    # conda's g++ adds its own folder to every RPATH.
    file(GLOB libraries "${prefix}/lib/*.so")
    foreach(library IN LISTS libraries)
      file(RPATH_SET FILE "${library}" NEW_RPATH "$ORIGIN")
    endforeach()
  endif()
endfunction()
