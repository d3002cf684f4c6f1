// Turns a query's products into scores in natural units, with all the options that change them.
#pragma once

#include "gpu/amd/mfma/matrix.cuh"
#include "gpu/math/modifiers.cuh"

namespace flashattn::gpu::amd {

// The lane's query.
struct QueryRow {
  int batch;
  int head;
  int query;      // in its sequence
  Range visible;  // the keys that the band leaves it
};

// The lane's first key in the step from key `step` on. scores[s][e] is 16 * s + e keys later.
FA_DEVICE int own_key(int step) { return step + 4 * lane_group(); }

// Replaces each score x with change(x, how far its key is after the lane's first).
template <int kFragments, class Change>
FA_DEVICE void change_each(Quad (&scores)[kFragments], const Change& change) {
#pragma unroll
  for (int s = 0; s < kFragments; ++s) {
#pragma unroll
    for (int e = 0; e < 4; ++e) scores[s][e] = change(scores[s][e], s * kSide + e);
  }
}

template <int kFragments>
FA_DEVICE void keep_keys(Quad (&scores)[kFragments], Range visible, int step) {
  const unsigned first = own_key(step - visible.begin);
  const unsigned count = visible.size();
  change_each(scores, [&](float x, int i) { return first + i < count ? x : -kInfinity; });
}

// `factor` brings products to natural units.
template <int kFragments>
FA_DEVICE void scale_and_cap(Quad (&products)[kFragments], float factor, float softcap) {
  if (softcap > 0) {
    const Softcap cap(factor, softcap);
    change_each(products, [&](float x, int) { return cap.score_of<Units::kNatural>(x); });
  } else {
#pragma unroll
    for (Quad& x : products) x *= factor;
  }
}

// Replaces each score x with change(x, its element of bias or mask). A key outside the band takes
// the element of one within it, so that no load needs a branch.
template <class Element, int kFragments, class Change>
FA_DEVICE void combine(Quad (&scores)[kFragments], const Rows& table, const QueryRow& row, int step,
                       const Change& change) {
  const Element* elements = table.row<const Element>(row.batch, afresh(row.query), row.head);
  const int first = own_key(step);
  Element loaded[kFragments][4];
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    const int key = first + i / 4 * kSide + i % 4;
    const unsigned seen = clamped(key, row.visible.begin, row.visible.end - 1);
    loaded[i / 4][i % 4] = elements[seen * table.channel_stride];
  }
  await_loads();
  change_each(scores, [&](float x, int i) { return change(x, loaded[i / kSide][i % 4]); });
}

// ALiBi, bias and mask. The scores of keys outside the band are left for keep_keys to hide.
template <int kFragments>
FA_DEVICE void modify_scores(Quad (&scores)[kFragments], const Attention& a,
                             const Sequence& sequence, const QueryRow& row, int step) {
  if (a.alibi) {
    const float slope = a.alibi[row.head];
    const auto ahead = static_cast<float>(diagonal_of(a, sequence.q_len, sequence.k_len) +
                                          (row.query - own_key(step)));
    change_each(scores,
                [&](float x, int i) { return add_alibi(x, slope, ahead - static_cast<float>(i)); });
  }
  if (row.visible.size() == 0) return;
  apply_tables<Type::kFp16, Type::kBf16>(
      a, [&](auto element, const Rows& table, const auto& change) {
        combine<decltype(element)>(scores, table, row, step, change);
      });
}

// Zeroes the weights that are dropped, and leaves the gain for the output. `step` is a multiple of
// 4, so the lane's four adjacent keys share two draws.
template <int kFragments>
FA_DEVICE void drop_weights(Quad (&weights)[kFragments], const Dropout& dropout,
                            const QueryRow& row, int step) {
  const Nonce nonce = dropout.nonce(afresh(row.batch), row.head);
  const uint32_t query = afresh(row.query);
  uint32_t kept = 0;
#pragma unroll 1
  for (int s = 0; s < kFragments; ++s) {
    const uint32_t first = own_key(step + s * kSide) & ~3U;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      kept |= uint32_t{dropout.keeps(nonce, query, first | e)} << (4 * s + e);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    if ((kept & 1U << i) == 0) weights[i / 4][i % 4] = 0;
  }
}

}  // namespace flashattn::gpu::amd
