# Sets FLASHATTN_GPU_SOURCES to the files that every GPU plug-in compiles.

set(FLASHATTN_GPU_SOURCES
  append.cu backward/plan.cu backward/prepare.cu block_map.cu copy.cu decode/decode.cu
  decode/merge.cu decode/split_call.cu general/backward.cu general/bias_gradient.cu
  general/forward.cu general/listed.cu latent/latent.cu padding.cu quantize/quantize.cu schedule.cu
  selection/rows.cu selection/select.cu selection/summarize.cu selection/unite.cu
  softmax/division.cu softmax/general_matmul.cu softmax/merge.cu softmax/rows.cu)
list(TRANSFORM FLASHATTN_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
