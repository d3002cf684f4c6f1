#include "gpu/dispatch/obstacle.h"
#include "gpu/nvidia/runtime.h"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {

const char* tma_obstacle(const Rows& rows, int tokens) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  if (const char* why = alignment_obstacle(rows)) return why;
  if ((rows.batch_stride | rows.token_stride | rows.head_stride) * bytes_of(rows.type) >=
      kStrideLimit) {
    return "has a stride of 2^40 bytes or more";
  }
  return rows.token_stride == 0 && tokens > 1 ? "is broadcast over its tokens" : nullptr;
}

CUtensorMap make_tensor_map(const Rows& rows, Extents extents, int box_tokens) {
  static const auto encode = FA_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const int64_t steps[] = {rows.token_stride, rows.head_stride, rows.batch_stride};
  const int counts[] = {extents.tokens, extents.heads, extents.batch};
  const int bytes = bytes_of(rows.type);
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(int64_t{extents.channels} * bytes / 2)};
  cuuint64_t byte_strides[3];
  for (int axis = 0; axis < 3; ++axis) {
    sizes[axis + 1] = steps[axis] != 0 ? counts[axis] : 1;
    byte_strides[axis] = steps[axis] != 0 ? bytes * steps[axis] : 16;
  }
  const cuuint32_t box[] = {kPanelColumns, static_cast<cuuint32_t>(box_tokens), 1, 1};
  const cuuint32_t every[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, rows.data, sizes, byte_strides, box, every,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(FLASHATTN_FAILURE, "CUDA failed describing a tensor to TMA: error %d", status);
  }
  return map;
}

bool can_map_bias(const Attention& a) {
  // A staged bias is rounded differently, and its strides follow the batch's longest sequence.
  return a.bias.data != nullptr && !a.batch_invariant && tma_obstacle(a.bias, 1) == nullptr;
}

CUtensorMap make_bias_map(const Attention& a, int box_queries) {
  return make_tensor_map(a.bias, {a.batch, a.survey.queries, a.q_heads, a.survey.keys},
                         bias_rows(a, box_queries));
}

}  // namespace flashattn::gpu::nvidia::sm90
