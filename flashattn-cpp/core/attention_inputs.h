// Validates what attention and its backward share: the inputs and the options.
#pragma once

#include "core/cache.h"
#include "core/stream.h"

namespace flashattn {

struct AttentionInputs {
  explicit AttentionInputs(const flashattn_attention_args& args)
      : q("q", args.q),
        q_rotary("q_rotary", args.q_rotary),
        q_scale("q_scale", args.q_scale),
        cu_q("cu_q", args.cu_q),
        q_len("q_len", args.q_len),
        alibi("alibi", args.alibi),
        sinks("sinks", args.sinks),
        bias("bias", args.bias),
        mask("mask", args.mask),
        ranges("ranges", args.ranges),
        block_mask("block_mask", args.block_mask),
        block_lists("block_lists", args.block_lists),
        indices("indices", args.indices),
        parents("parents", args.parents),
        device_offset("device_offset", args.device_offset),
        prepared_mask("prepared_mask", args.prepared_mask),
        cache(args, args.cu_k),
        out_("out", args.out) {}

  // The type of out, probs and bias, and its origin for messages.
  Type result_type() const;
  const char* result_type_source() const;

  // For an operation that takes none of q_rotary, indices, parents and a k of type mla656.
  void refuse_forward_tensors(const char* operation) const;

  // Reads the call without its outputs. Call it before the functions below.
  Attention read(const flashattn_stream& stream, const flashattn_attention_args& args) const;

  // These check a tensor that has to be present.
  Rows read_like_out(const Tensor& t, Device device, const Attention& a) const;
  Rows read_like_lse(const Tensor& t, Device device) const;
  // For a tensor with an element for each score. Lowers most_queries and most_keys to fit it.
  Rows read_by_score(const Tensor& t, bool broadcasts, Device device, Attention& a) const;

  // `output` must not overlap the inputs or `others`, which may include it.
  void require_writable(const Tensor& output, std::initializer_list<const Tensor*> others) const;

  Tensor q, q_rotary, q_scale, cu_q, q_len, alibi, sinks, bias, mask, ranges, block_mask,
      block_lists, indices, parents, device_offset, prepared_mask;
  CacheTensors cache;

 private:
  Tensor out_;
};

inline uint64_t offset_advance(const Attention& a) {
  return a.dropout ? Dropout::kOffsetAdvance : 0;
}

}  // namespace flashattn
