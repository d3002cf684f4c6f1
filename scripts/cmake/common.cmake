# What the builds of the C library and of the JNI library share.
include("${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake")
get_filename_component(ROOT "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)

# Every plug-in, and for each the compute capabilities of the GPUs that get it by default.
set(PLUGINS sm90)
set(sm90_CAPABILITIES "9\\.0")

set(NATIVE_INSTALL "${ROOT}/flashattn-cpp/target/install")
# Holds "pinned" or "system": the toolchain that made NATIVE_INSTALL.
set(TOOLCHAIN_RECORD "${ROOT}/flashattn-cpp/target/toolchain")

# Configures and builds a CMake project, and installs it into an emptied prefix. Each toolchain has
# its own build folder under `work`. Further arguments go to the configure step.
function(build_project toolchain source work prefix)
  set(cmake "${CMAKE_COMMAND}")
  set(options -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
              -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_MESSAGE=NEVER)
  if(toolchain STREQUAL "pinned")
    set(cmake "${PINNED_PREFIX}/bin/cmake")
    set(ENV{PATH} "${PINNED_PREFIX}/bin:$ENV{PATH}")
    set(portable "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL")
    list(APPEND options -GNinja
      "-DCMAKE_PREFIX_PATH=${PINNED_PREFIX}"
      "-DCMAKE_C_COMPILER=${PINNED_CC}"
      "-DCMAKE_CXX_COMPILER=${PINNED_CXX}"
      "-DCMAKE_CUDA_COMPILER=${PINNED_PREFIX}/bin/nvcc"
      "-DCMAKE_CUDA_HOST_COMPILER=${PINNED_CXX}"
      "-DCMAKE_SHARED_LINKER_FLAGS=${portable}"
      "-DCMAKE_MODULE_LINKER_FLAGS=${portable}")
  endif()

  find_program(ccache ccache NO_CACHE)
  if(NOT ccache)
    set(ccache "")
  endif()
  foreach(language C CXX CUDA)
    list(APPEND options "-DCMAKE_${language}_COMPILER_LAUNCHER=${ccache}")
  endforeach()
  # Lets checkouts in different folders share their objects.
  set(ENV{CCACHE_BASEDIR} "${ROOT}")

  if(NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
    cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
    set(ENV{CMAKE_BUILD_PARALLEL_LEVEL} "${cores}")
  endif()

  set(build "${work}/build-${toolchain}")
  file(REMOVE_RECURSE "${prefix}")
  execute_process(
    COMMAND "${cmake}" -S "${source}" -B "${build}" --log-level=WARNING --no-warn-unused-cli
            ${options} ${ARGN}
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
