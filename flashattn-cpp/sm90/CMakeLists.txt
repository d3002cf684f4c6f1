# Each instantiation is a file of its own, so that they compile side by side and cache apart.
set(kernels)
foreach(type Bf16 Fp16)
  foreach(shape RANGE 3)  # the entries of kForwardShapes
    set(file ${CMAKE_CURRENT_BINARY_DIR}/forward_${type}_${shape}.cu)
    file(CONFIGURE OUTPUT ${file} CONTENT
      "#define FA_TYPE k${type}\n#define FA_SHAPE ${shape}\n#include \"sm90/forward/kernel.cu\"\n")
    list(APPEND kernels ${file})
  endforeach()
endforeach()

flashattn_cuda_plugin(flashattn_sm90 GENCODE arch=compute_90a,code=sm_90a
  SOURCES plugin.cu tensor_map.cu forward/forward.cu ${kernels})
