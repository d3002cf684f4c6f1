# The entries of kForwardShapes and of kBackwardShapes: all, and those that have featured kernels.
set(Forward_false 0 1 2 3 4 5)
set(Forward_true 1 3 5)
set(Chunk_false 1 2 3 5 6)
set(Chunk_true 1 3 5)
set(Backward_false 0 1 2 3 4 5)
set(Backward_true 1 3 4 5)

set(kernels)
foreach(kernel Forward Chunk Backward)
  string(TOLOWER ${kernel} folder)
  foreach(featured false true)
    foreach(shape IN LISTS ${kernel}_${featured})
      flashattn_instantiate(kernels ${shape}_${featured} ${folder}/kernel.cuh ${kernel}
        "Type::kBf16, ${shape}, ${featured}" "Type::kFp16, ${shape}, ${featured}")
    endforeach()
  endforeach()
endforeach()
foreach(rows 16 32 64)
  flashattn_instantiate(kernels rows_${rows} ../latent/kernel.cuh Latent "Type::kBf16, ${rows}"
    "Type::kFp16, ${rows}" "Type::kE4m3, ${rows}" "Type::kMla656, ${rows}")
endforeach()

# Other cards compile the PTX when they first load it. core/backends.cpp knows the default list.
string(REPLACE "," ";" code "${FLASHATTN_SM80_CODE}")
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  list(REMOVE_ITEM code 120)
endif()
list(TRANSFORM code PREPEND sm_)
string(JOIN "," code ${code} compute_80)
flashattn_cuda_plugin(flashattn_sm80 GENCODE "arch=compute_80,code=[${code}]"
  SOURCES plugin.cu latent.cu softmax_matmul.cu
    forward/forward.cu forward/half_sums.cu chunk/chunk.cu backward/backward.cu ${kernels})
