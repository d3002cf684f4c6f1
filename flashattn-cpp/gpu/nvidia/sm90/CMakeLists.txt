set(kernels)
foreach(type Bf16 Fp16)
  foreach(shape RANGE 3)  # the entries of kForwardShapes
    set(configurations None Light All)
    if(NOT shape EQUAL 2)
      list(APPEND configurations StagedBias)
    endif()
    list(TRANSFORM configurations PREPEND "Type::k${type}, ${shape}, OptionSet::k")
    flashattn_instantiate(kernels ${type}_${shape} forward/kernel.cuh Forward ${configurations})
    flashattn_instantiate(kernels ${type}_${shape} chunk/kernel.cuh Chunk
      "Type::k${type}, ${shape}, false" "Type::k${type}, ${shape}, true")
  endforeach()
  flashattn_instantiate(kernels ${type}_narrowed forward/kernel.cuh Forward
    "Type::k${type}, 4, OptionSet::kNone" "Type::k${type}, 5, OptionSet::kNone")
  # The entries of kBackwardShapes without options, and then those with them.
  set(configurations "1, Pass::kWhole" "3, Pass::kValues" "3, Pass::kKeysAndQueries"
    "4, Pass::kValues" "4, Pass::kKeysAndQueries")
  list(TRANSFORM configurations REPLACE ".+" "Type::k${type}, \\0, BackwardOptions::kNone")
  flashattn_instantiate(kernels ${type}_narrowed backward/kernel.cuh Backward ${configurations})
  flashattn_instantiate(kernels ${type} latent/kernel.cuh Latent
    "Type::k${type}, Type::k${type}" "Type::k${type}, Type::kE4m3" "Type::k${type}, Type::kMla656")
  flashattn_instantiate(kernels ${type} ../short/kernel.cuh Short
    "Type::k${type}, 256, true" "Type::k${type}, 512, true")
  flashattn_instantiate(kernels ${type} ../short/backward.cuh ShortBackward
    "Type::k${type}, 32" "Type::k${type}, 64" "Type::k${type}, 128" "Type::k${type}, 256")
  foreach(pass "0, Pass::kWhole" "2, Pass::kWhole" "5, Pass::kValues" "5, Pass::kKeysAndQueries")
    string(MAKE_C_IDENTIFIER "${type}_${pass}" name)
    set(configurations None Light All)
    if(pass MATCHES Whole)
      list(APPEND configurations StagedBias Dropout)
    endif()
    list(TRANSFORM configurations PREPEND "Type::k${type}, ${pass}, BackwardOptions::k")
    flashattn_instantiate(kernels ${name} backward/kernel.cuh Backward ${configurations})
  endforeach()
endforeach()
foreach(size 64 128 256)
  flashattn_instantiate(kernels ${size} eight_bit/kernel.cuh EightBit
    "${size}, false" "${size}, true")
endforeach()

flashattn_cuda_plugin(flashattn_sm90 GENCODE arch=compute_90a,code=sm_90a
  SOURCES plugin.cu aligned_bias.cu ../short/backward.cu small_calls.cu softmax_matmul.cu eight_bit/precision.cu
    tensor_map.cu backward/backward.cu chunk/chunk.cu eight_bit/eight_bit.cu eight_bit/values.cu
    forward/forward.cu latent/latent.cu latent/narrow/kernel.cu wide/kernel.cu wide/wide.cu ${kernels})
target_compile_definitions(flashattn_sm90 PRIVATE FLASHATTN_RACECHECK=$<BOOL:${FLASHATTN_RACECHECK}>)
