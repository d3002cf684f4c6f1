// Backward's panel: `open` loads q, out and d_out, and `close` stores dq.
#pragma once

#include "cpu/kernel/normalisers.h"
#include "cpu/kernel/paired_tile.h"

namespace flashattn::cpu::FA_TARGET {

// dK and dV are sums over the lanes, so every lane must be finite: unused rows, and those that see
// no key, hold zeros.
struct BackwardPanel : Panel {
  KnownSoftmax softmax;
  Lanes delta;       // d_out . out - d_lse
  Lanes* d_outputs;  // dO^T: an entry for each channel
  Lanes* d_queries;  // dQ^T, not yet scaled
  // Q and dO with channels in the lanes: for each kPanelRows channels, an entry for each row.
  Lanes* query_rows;
  Lanes* d_output_rows;

  FA_INLINE void assign(const Attention& a, const Block& block, int first,
                        const BackwardLayout& layout, float* scratch) {
    const int head_size = round_up(a.head_size, kPanelRows);
    const int value_size = round_up(a.value_size, kPanelRows);
    Panel::assign(a, block, first,
                  lanes_at(scratch + layout.panels + ptrdiff_t{first} * layout.row_floats));
    d_outputs = queries + head_size;
    d_queries = d_outputs + value_size;
    // park() moves layout.head_size channels, which may be more than `head_size`.
    d_output_rows = d_queries + greater<int64_t>(head_size, layout.head_size);
    query_rows = d_output_rows + value_size;
  }

  void prefetch_inputs(const Backward& b, Prefetcher& prefetcher) const {
    prefetch(b.a.q, b.a.head_size, prefetcher);
    prefetch(b.d_out, b.a.value_size, prefetcher);
    prefetch(b.a.out, b.a.value_size, prefetcher);
  }

  void open(const Backward& b, const Normalisers& normalisers, const Rows& sink_terms,
            float* staging) {
    const Attention& a = b.a;
    softmax = normalisers.softmax_of(*this);
    delta = {};
    for (int v = 0; v < kPanelVectors; ++v) {
      const ptrdiff_t head_size = stage(a, a.q, a.head_size, v, staging, query_rows);
      take_queries<Fp32Operands>(a, v, staging, head_size);
      const ptrdiff_t value_size = stage(a, b.d_out, a.value_size, v, staging, d_output_rows);
      to_lanes(d_outputs, v, staging, value_size);
      find_deltas(b, v, staging, value_size);
    }
    for (int c = 0; c < a.head_size; ++c) d_queries[c] = {};

    for (int row = 0; b.d_sinks && row < rows; ++row) {
      number_of(sink_terms, batch, token[row], head[row]) =
          -normalisers[place[row]].sink_prob * delta.vector[row / kLanes][row % kLanes];
    }
  }

  // After `open`, for Operands that hold pairs: of neighbouring channels, and of rows a vector
  // apart.
  template <class Operands>
  void pair_up(const Attention& a) {
    const auto pair = [](Lanes* by_channel, Lanes* by_row, int channels) {
      for (int c = 0; c < channels; c += 2) {
        by_channel[c / 2] = paired<Operands>(by_channel[c], by_channel[c + 1]);
      }
      for (int c = 0; c < channels; c += kPanelRows) {
        for (int i = c; i < c + kLanes; ++i)
          by_row[i] = paired<Operands>(by_row[i], by_row[i + kLanes]);
      }
    };
    pair(queries, query_rows, a.head_size);
    pair(d_outputs, d_output_rows, a.value_size);
  }

  void close(const Backward& b, float* staging) const {
    const int head_size = b.a.head_size;
    const ptrdiff_t pitch = round_up(head_size, kLanes);
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      for (int c = 0; c < head_size; ++c) d_queries[c].vector[v] *= b.a.scale;
      from_lanes(staging, pitch, d_queries, v);
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        write_row(row_in(b.dq, row, head_size), staging + (row - first) * pitch);
      }
    }
  }

 private:
  FA_INLINE bool counts(const Attention& a, int row) const {
    return row < rows && number_of(a.lse, batch, token[row], head[row]) != -kInfinity;
  }

  // Reads vector v's rows to `staging` and `as_rows`. Returns their pitch in `staging`.
  ptrdiff_t stage(const Attention& a, Rows tensor, int channels, int v, float* staging,
                  Lanes* as_rows) const {
    const ptrdiff_t pitch = round_up(channels, kLanes);
    for (int row = v * kLanes; row < (v + 1) * kLanes; ++row, staging += pitch) {
      if (counts(a, row)) {
        store(staging + pitch - kLanes, Floats{});
        read_row(row_in(tensor, row, channels), staging);
      } else {
        for (ptrdiff_t c = 0; c < pitch; c += kLanes) store(staging + c, Floats{});
      }
      for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
        as_rows[(c & -kPanelRows) + row].vector[c / kLanes & 1] = load<Floats>(staging + c);
      }
    }
    return pitch;
  }

  // `d_out` holds the staged rows.
  void find_deltas(const Backward& b, int v, const float* d_out, ptrdiff_t pitch) {
    alignas(64) float out[kMaxHeadSize];
    store(out + pitch - kLanes, Floats{});
    Floats products[kLanes] = {};
    for (int lane = 0, row = v * kLanes; lane < kLanes; ++lane, ++row, d_out += pitch) {
      if (!counts(b.a, row)) continue;
      read_row(row_in(b.a.out, row, b.a.value_size), out);
      Floats sum{};
      for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
        sum = multiply_add(load<Floats>(out + c), load<Floats>(d_out + c), sum);
      }
      products[lane] = sum;
      if (b.d_lse.data != nullptr) {
        delta.vector[v][lane] = -number_of(b.d_lse, batch, token[row], head[row]);
      }
    }
    swap_quarters<kLanes / 2>(products, EachLane{});
    for (const Floats part : products) delta.vector[v] += part;
  }
};

}  // namespace flashattn::cpu::FA_TARGET
