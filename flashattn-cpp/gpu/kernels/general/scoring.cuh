// The score modifiers for one query and key at a time, in natural units and with exact functions.
#pragma once

#include "common/tree_mask.h"
#include "gpu/math/modifiers.cuh"
#include "gpu/math/split_lse.cuh"
#include "gpu/math/visibility.cuh"

namespace flashattn::gpu::general {

// Which of q and q_rotary holds a query channel, and the range of channels that it holds.
struct QueryPart {
  const Rows& tensor;
  Range channels;

  FA_DEVICE QueryPart(const Attention& a, int channel)
      : tensor(channel < end_of_q(a) ? a.q : a.q_rotary),
        channels(channel < end_of_q(a) ? Range{0, end_of_q(a)} : Range{end_of_q(a), a.head_size}) {}

 private:
  FA_DEVICE static int end_of_q(const Attention& a) {
    return a.q_rotary.data != nullptr ? a.value_size : a.head_size;
  }
};

// No product here may fuse into an FMA, so that every kernel gets the same bits.
struct Score {
  float value = -kInfinity;
  float derivative = 0;  // d(value) / d(q . k)

  // After the scale and the softcap.
  FA_DEVICE static Score of(const Attention& a, float product) {
    const float x = unfused_product(product, a.scale);
    if (a.softcap == 0) return {x, a.scale};
    const float t = tanhf(x / a.softcap);
    return {unfused_product(a.softcap, t), a.scale * Softcap::derivative_at(t)};
  }

  FA_DEVICE bool hidden() const { return value == -kInfinity; }

  FA_DEVICE float probability(SplitLse lse) const { return expf(lse.exponent(value)); }
};

// For one head of one sequence. Queries and keys count from its first.
class Scoring {
 public:
  FA_DEVICE Scoring(const Attention& a, const Sequence& sequence, int b, int head)
      : a_(a),
        batch_(b),
        head_(head),
        diagonal_(diagonal_of(a, sequence.q_len, sequence.k_len)),
        nonce_(a.dropout ? a.dropout.nonce(b, head) : Nonce{}) {}

  // The query and the key exist, and lie in the band.
  FA_DEVICE Score score(int query, int key, float product, const TreeMask& tree = {}) const {
    if (a_.kept && !a_.kept.row(batch_, head_, query).keeps(key / a_.kept.keys)) return {};
    if (!tables_show(a_, batch_, head_, query, key)) return {};
    Score x = Score::of(a_, product);
    if (a_.alibi) {
      const int64_t distance = diagonal_ + (tree.depth_of(query) - tree.position_of(key));
      x.value = add_alibi(x.value, a_.alibi[head_], static_cast<float>(distance));
    }
    if (a_.bias.data != nullptr) {
      x.value += load_float(a_.bias.data, a_.bias.type, index(a_.bias, query, key));
    }
    return x.hidden() ? Score{} : x;
  }

  FA_DEVICE bool drops(int query, int key) const {
    return a_.dropout && !a_.dropout.keeps(nonce_, query, key);
  }

  // In bias, mask or probs.
  FA_DEVICE int64_t index(const Rows& t, int query, int key) const {
    return t.offset(batch_, query, head_) + key * t.channel_stride;
  }

 private:
  const Attention& a_;
  const int batch_;
  const int head_;
  const int64_t diagonal_;
  const Nonce nonce_;
};

// Whether block sparsity drops all of a tile of up to 64 x 64, whose queries and keys exist.
FA_DEVICE bool keeps_none(const Attention& a, int b, int head, Range queries, Range keys) {
  if (!a.kept) return false;
  const int query = queries.begin + static_cast<int>(threadIdx.x) / 2;
  const int key = threadIdx.x % 2 == 0 ? keys.begin : keys.end - 1;
  return !any_thread(query < queries.end && a.kept.row(b, head, query).keeps(key / a.kept.keys));
}

// A block of threads checks the lists of some queries of a sequence.
FA_DEVICE void check_lists(const Attention& a, const Sequence& sequence, int b, int head,
                           Range queries) {
  if (!a.kept || !a.kept.are_lists() || sequence.k_len == 0) return;
  for (int query = queries.begin + warp_index(); query < queries.end;
       query += blockDim.x / kLanes) {
    const KeptRow list = a.kept.row(b, head, query);
    for (int i = lane_index(); i < list.size; i += kLanes) {
      if (!list.is_in_order(i)) a.faults->raise(Fault::kBlockLists, b);
    }
  }
}

}  // namespace flashattn::gpu::general
