set(kernels)
foreach(type Bf16 Fp16)
  foreach(shape RANGE 3)  # the entries of kForwardShapes that do not widen
    flashattn_instantiate(kernels ${type}_${shape} sm90/forward/kernel.cuh Forward
      "Type::k${type}, ${shape}, false" "Type::k${type}, ${shape}, true")
  endforeach()
endforeach()
flashattn_instantiate(kernels widening sm90/forward/kernel.cuh Forward "Type::kBf16, 4, true")

flashattn_cuda_plugin(flashattn_sm90 GENCODE arch=compute_90a,code=sm_90a
  SOURCES plugin.cu tensor_map.cu forward/forward.cu ${kernels})
