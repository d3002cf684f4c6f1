// The query rows that share the lanes, and their way in from q and out to `out` and `lse`.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/mask.h"
#include "cpu/kernel/softmax.h"

namespace flashattn::cpu::FA_TARGET {

struct Panel {
  Softmax softmax;
  Mask mask;
  Lanes* queries;  // Q^T times the sign of the scale: an entry for each word of channels
  Lanes* outputs;  // O^T, not yet normalised: an entry for each channel
  int64_t first_row;
  int rows;
};

// Where a panel's rows lie in q, out and lse.
struct Places {
  FA_INLINE Places(const Attention& a, const Block& block, const Panel& panel) {
    const int group = a.group();
    int next_query = static_cast<int>(panel.first_row / group);
    int member = static_cast<int>(panel.first_row % group);
    int row = 0;
    do {
      query[row] = next_query;
      head[row] = block.k_head * group + member;
      if (++member == group) {
        member = 0;
        ++next_query;
      }
    } while (++row < panel.rows);
  }

  int query[kPanelRows];
  int head[kPanelRows];
};

FA_INLINE float* words_of(Floats& vector) { return reinterpret_cast<float*>(&vector); }

// Readies a panel whose rows and memory are set.
template <class Operands>
void open_panel(const Attention& a, const Block& block, Panel& panel, float* staging) {
  const Places places(a, block, panel);
  panel.softmax.reset(__builtin_fabsf(a.scale));
  panel.mask.reset(block.sequence, places.query, panel.rows);

  const ptrdiff_t words = round_up(ceil_div(a.head_size, Operands::kPerWord), kLanes);
  for (int first = 0, v = 0; first < panel.rows; first += kLanes, ++v) {
    const int rows = lesser(kLanes, panel.rows - first);
    for (int i = 0; i < rows; ++i) {
      const int token = block.sequence.q_start + places.query[first + i];
      Operands::pack_channels(row_of(a.q, block.batch, token, places.head[first + i], a.head_size),
                              staging + i * words);
    }
    // Spare lanes compute on whatever the staging rows hold, and are never stored.
    for (ptrdiff_t c = 0; c < words; c += kLanes) {
      transpose(words_of(panel.queries[c].vector[v]), kPanelRows, staging + c, words);
    }
    if (a.scale < 0) {
      for (ptrdiff_t c = 0; c < words; ++c) {
        Floats& query = panel.queries[c].vector[v];
        query = bit_cast<Floats>(bit_cast<Words>(query) ^ Operands::kSignBits);
      }
    }
    for (int c = 0; c < a.value_size; ++c) panel.outputs[c].vector[v] = Floats{};
  }
}

inline void close_panel(const Attention& a, const Block& block, Panel& panel, float* staging) {
  const Places places(a, block, panel);
  const ptrdiff_t pitch = round_up(a.value_size, kLanes);
  for (int first = 0, v = 0; first < panel.rows; first += kLanes, ++v) {
    panel.softmax.normalise(panel.outputs, a.value_size, v);
    for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
      transpose(staging + c, pitch, words_of(panel.outputs[c].vector[v]), kPanelRows);
    }
    for (int row = first; row < lesser(first + kLanes, panel.rows); ++row) {
      const int token = block.sequence.q_start + places.query[row];
      const int head = places.head[row];
      write_row(row_of(a.out, block.batch, token, head, a.value_size),
                staging + (row - first) * pitch);
      if (a.lse.data == nullptr) continue;
      static_cast<float*>(a.lse.data)[a.lse.offset(block.batch, token, head)] =
          panel.softmax.log_sum_exp(row);
    }
  }
}

}  // namespace flashattn::cpu::FA_TARGET
