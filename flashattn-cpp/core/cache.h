// Validates keys and values as attention reads them and append writes them: dense, ragged or
// paged, and perhaps quantised.
#pragma once

#include "core/tensor.h"

namespace flashattn {

struct Cache {
  struct Side {
    Rows rows;
    Quantisation quantisation;
    int channels;
  };

  Side k, v;  // v is all zero if it is absent
  Ints cu_k, k_len;
  Pages pages;
  int batch;
  int tokens;  // the extent of the token axis, or what a row of the page table has room for
  int heads;
};

// Sets the keys' and the values' side of a call.
void assign_cache(const Cache& cache, Attention& a);

// `use` names, for the message, what does not support mla656.
void refuse_mla656(const Tensor& t, const char* use);

// k or v, with its scales and zero points.
struct StoredTensors {
  Tensor stored, scale, zero;

  // The rank is already checked. `why` says where the expected number comes from.
  void require_channels(int channels, const char* why) const;

  // Integer codes with a default scale of 1 would silently lose nearly everything.
  void require_scale_for_integers() const;
};

struct CacheTensors {
  template <class Args>
  CacheTensors(const Args& args, const flashattn_tensor* offsets)
      : k{{"k", args.k}, {"k_scale", args.k_scale}, {"k_zero", args.k_zero}},
        v{{"v", args.v}, {"v_scale", args.v_scale}, {"v_zero", args.v_zero}},
        cu_k("cu_k", offsets),
        k_len("k_len", args.k_len),
        page_table("page_table", args.page_table) {}

  // Checks that they agree with each other, and hold as many sequences as the tensor named
  // `batch_source`, which has `batch`.
  Cache read(Device device, int batch, const char* batch_source) const;

  // Likewise, for any number of sequences.
  Cache read(Device device) const { return read(device, 0, nullptr); }

  // Whether only the device knows how many keys a sequence has.
  bool has_lengths() const { return cu_k || k_len; }

  // For 8-bit attention, which reads its scales itself.
  CacheTensors without_scales() const;

  // `output` may be one of these tensors, and must not overlap the others.
  void require_apart_from(const Tensor& output) const;

  StoredTensors k, v;
  Tensor cu_k, k_len, page_table;
  bool reads_scales = true;
};

}  // namespace flashattn
