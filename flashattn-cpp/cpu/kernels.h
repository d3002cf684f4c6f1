// The kernels' units of work, their scratch memory, and their table for one instruction set.
#pragma once

#include <atomic>

#include "common/append.h"
#include "common/backward.h"
#include "common/indices.h"
#include "common/selection.h"
#include "common/sequence.h"
#include "common/softmax.h"
#include "common/tree_mask.h"
#include "cpu/runs.h"

namespace flashattn::cpu {

// Keys are fetched, and the softmax advances, a tile at a time.
inline constexpr int kTileKeys = 96;
// In block-sparse attention a tile has to lie within one block of keys.
inline constexpr int kKeptTileKeys = 64;
inline constexpr int kSoftmaxStep = 4;  // keys at once
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelRows = 2 * kMaxLanes;
inline constexpr int kMaxBlockRows = 512;

// One thread's task: consecutive query rows of a sequence and key head, as in packed GQA. Row r is
// query r / group under the key head's query head r % group.
struct Block {
  Sequence sequence;
  int batch;
  int k_head;
  int64_t first_row;
  int rows;
  const Tables* tables = nullptr;  // if the call has_tables
  // For a subset of a block's rows: their indices in it, ascending.
  const int* places = nullptr;

  FA_INLINE int place(int row) const { return places != nullptr ? places[row] : row; }
};

// A bit for each key of a tile.
__extension__ using KeyBits = unsigned __int128;
static_assert(kTileKeys < 128);

// The bits of those of `keys` that lie in `tile`.
FA_INLINE KeyBits bits_of(Range keys, Range tile) {
  keys = overlap(keys, tile);
  return keys.size() > 0 ? ((KeyBits{1} << keys.size()) - 1) << (keys.begin - tile.begin) : 0;
}

// Widens `keys` to whole steps, which are counted from the start of `bounds` and stop at its end.
FA_INLINE Range in_steps(Range keys, int step, Range bounds) {
  return {keys.begin - (keys.begin - bounds.begin) % step,
          lesser(bounds.begin + round_up(keys.end - bounds.begin, step), bounds.end)};
}

// The block-sparse tile that holds a visible key.
FA_INLINE Range kept_tile_at(int key, Range visible) {
  const int begin = key / kKeptTileKeys * kKeptTileKeys;
  return overlap({begin, begin + kKeptTileKeys}, visible);
}

FA_INLINE Range queries_of_block(const Attention& a, const Block& block) {
  const auto query = [&](int row) {
    return static_cast<int>((block.first_row + block.place(row)) / a.group());
  };
  return {query(0), query(block.rows - 1) + 1};
}

// By the band alone.
FA_INLINE Range keys_of_block(const Attention& a, const Block& block) {
  return TreeMask(a, block.batch, block.sequence)
      .keys_of_any(block.sequence, queries_of_block(a, block));
}

// An odd number of cache lines, so that a column of a tile falls into every set of the cache.
FA_INLINE int pitch_of(int channels) { return (ceil_div(channels, kMaxLanes) | 1) * kMaxLanes; }

// Offsets into a thread's scratch memory, in floats. They are the same for every instruction set,
// so that a plan survives a change of it.
struct ScratchLayout {
  int64_t head_size;   // rounded up to whole vectors
  int64_t value_size;  // likewise
  int block_rows;      // the most rows that a block may have
  int key_pitch;       // from one key of a tile to the next
  int value_pitch;     // from one value to the next
  int keys;
  int values;
  int terms;
  int parked;   // block-sparse: each row's accumulators while it is in no panel
  int staging;  // kMaxLanes rows, to be transposed into or out of the lanes
  int floats;
};

struct ForwardLayout : ScratchLayout {
  int queries;
  int outputs;
  int scores;
};

struct SelectLayout : ScratchLayout {
  int queries;
  int scores;
};

// An entry among a row's best blocks.
struct Ranked {
  float score;
  int block;  // -1 if the row has too few
};

// The block of keys that holds a query's position, or else the last; -1 if it sees no key.
FA_INLINE int own_block(const Attention& a, const Sequence& sequence, int query) {
  const int64_t position = query + diagonal_of(a, sequence.q_len, sequence.k_len);
  const int64_t key = lesser<int64_t>(position, sequence.k_len - 1);
  return key < 0 ? -1 : static_cast<int>(key) / a.kept.keys;
}

// Backward sums dK and dV over a tile of this many query rows at once.
inline constexpr int kQueryTileRows = 64;
// Room for a panel's scores of one tile: the softmax's last step may pass the tile's end.
inline constexpr int kPanelEntries = kTileKeys + kSoftmaxStep;

struct BackwardLayout : ScratchLayout {
  int row_floats;  // of each row in `panels`
  int key_pairs;   // a second copy of a bf16 tile's keys
  int panels;
  int weights;  // a query tile's probabilities
  int d_scores;
  int d_keys;  // a tile's, with the pitches of keys and values
  int d_values;
  int d_bias;  // a tile's, for each row of the block
};

// The blocks of a key head take turns, in a fixed order, to add to each tile's dK and dV. The first
// starts the sum, and the last writes it to dk and dv.
struct alignas(64) BackwardBlock : Block {
  Range keys;          // in whole tiles
  Range earlier_keys;  // those of the block whose turn comes before
  Range later_keys;    // and after
  // The sums so far, from the sequence's first key on: head_size and value_size floats for each.
  float* totals;
  // Each row's term of d_sinks, if that is wanted.
  Rows sink_terms;
  const BackwardBlock* earlier;  // null if it is known to have ended
  std::atomic<int> added;        // the key up to which this block has had its turns
  // Where d_bias is summed over rows, all blocks take turns in the order in which they start.
  const BackwardBlock* previous;  // null if there is none to wait for
  std::atomic<int> biased;        // the key up to which it and all before it have added to d_bias

  void await_turn(Range tile) const;
  void end_turn(Range tile);
  // For the keys before `end`.
  void await_bias_turn(int end) const;
  void end_bias_turn(int end);
};

// A quad is four query rows of a key head, which share each load of K and V.
inline constexpr int kQuadRows = 4;
inline constexpr int kDecodeKeys = 16;
inline constexpr int kMaxBundleRows = 64;
inline constexpr int kMaxSplits = 32;  // of a sequence's keys

// A wide bundle's tile. This many latent keys leave room in L2 for its panels.
inline constexpr int kWideKeys = 48;
static_assert(kWideKeys <= kTileKeys);

// The rows that decode together: all those of some neighbouring key heads of a sequence, in quads;
// or, if it is "wide", up to kMaxBundleRows of one key head, in panels.
struct Bundle {
  Sequence sequence;  // with indices, a single query whose keys are the entries of its list
  int batch;
  Range k_heads;
  int rows;  // of each key head
  int first_row;
  bool is_wide;
  Range stored_keys;  // with indices, where the sequence's keys lie on k's token axis
  const Tables* tables;

  FA_INLINE int quads_per_head() const { return ceil_div(rows, kQuadRows); }
  FA_INLINE Block as_block() const {
    return {sequence, batch, k_heads.begin, first_row, rows, tables};
  }

  FA_INLINE ListedKey listed(const Attention& a, int i) const {
    return find_listed(a, batch, stored_keys.begin, stored_keys.size(),
                       a.indices.at(batch, sequence.q_start, i));
  }

  // Pops `entries` until it has found `most` keys, and returns how many it found.
  FA_INLINE int gather(const Attention& a, Range& entries, int most, Slot* slots) const {
    int count = 0;
    for (; count < most && entries.begin < entries.end; ++entries.begin) {
      const ListedKey key = listed(a, entries.begin);
      if (key.state == ListedKey::kFound) slots[count++] = key.slot;
    }
    return count;
  }
};

// row_max and row_sum, in a wide bundle's partial result.
inline constexpr int kSavedRowFloats = 2;

// The sizes of decoding's memory, in floats; the same for every instruction set.
struct DecodeLayout {
  int64_t query_floats;    // of a quad's queries
  int64_t quad_floats;     // of a quad's partial result
  int64_t partial_floats;  // of a bundle's
  int64_t staging;         // where a tile as fp32 follows the queries in a thread's scratch memory
  ForwardLayout wide;      // of the same memory, for a wide bundle
};

// A row of zeros in any floating-point type.
inline constexpr float kZeros[kMaxHeadSize] = {};

// `count` elements of `type` that lie `stride` elements apart.
struct Slice {
  void* data;
  Type type;
  int64_t stride;
  int count;
};

// The elements of a cache's row that hold its first `channels` channels.
FA_INLINE int elements_of(Type type, int channels) {
  return type == Type::kMla656 ? Mla656::kBytes : channels / channels_per_element(type);
}

// The first `count` channels of a tensor's row.
FA_INLINE Slice row_of(const Rows& rows, int batch, int token, int head, int count) {
  const int64_t at = rows.offset(batch, token, head) * bytes_of(rows.type);
  return {static_cast<char*>(rows.data) + at, rows.type, rows.channel_stride, count};
}

// The slice from element `first` on.
FA_INLINE Slice from_element(Slice slice, int first) {
  return {static_cast<char*>(slice.data) + first * slice.stride * bytes_of(slice.type), slice.type,
          slice.stride, slice.count - first};
}

// Slices that lie `pitch` elements apart.
struct Sheet {
  Slice first_row;
  int64_t pitch;
  int rows;

  FA_INLINE Slice row(int i) const {
    Slice slice = first_row;
    slice.data = static_cast<char*>(slice.data) + i * pitch * bytes_of(slice.type);
    return slice;
  }
};

// The most rows, and columns, that are transposed at once: as 32-bit words, and by a copy.
inline constexpr int kSheetSide = 64;
inline constexpr int kCopySide = 2 * kSheetSide;

// The element of an fp32 tensor that has one for each row.
FA_INLINE float& number_of(const Rows& rows, int batch, int token, int head) {
  return static_cast<float*>(rows.data)[rows.offset(batch, token, head)];
}

// The fp32 memory for a piece of a softmax's row is a multiple of this many floats.
inline constexpr int kPieceStep = 4 * kMaxLanes;

struct PieceTotals {
  float row_max;  // of the scores times the sign of the scale
  float row_sum;  // of the weights, which are 1 at the maximum
};

// Rows of a softmax that are neighbours on the last of its RowAxes. Its scratch memory holds a tile
// of columns for each panel.
struct RowBlock {
  static constexpr int kMaxRows = 128;
  static constexpr int kTileColumns = 1024;

  int64_t first_row;
  int rows;

  // Of a panel: whole squares, and one more, which keeps the panels in different sets of the cache.
  static FA_INLINE int entries_of(const RowSoftmax& s) {
    return round_up(static_cast<int>(lesser<int64_t>(s.columns, kTileColumns)), kMaxLanes) + 1;
  }
};

// A Block of softmax_matmul. Its scratch memory holds a tile of values, then the outputs.
struct ScoreBlock {
  static constexpr int kMaxRows = 256;

  int batch;
  int k_head;
  int64_t first_row;
  int rows;
};

struct Kernels {
  int panel_rows;
  // `next` is the thread's next block, to prefetch; null if it is not known.
  void (*forward)(const Attention&, const Block& block, const Block* next, const ForwardLayout&,
                  float* scratch);
  // Writes the probabilities of the keys that a block sees, from lse.
  void (*probs)(const Attention&, const Block&, const ForwardLayout&, float* scratch);
  void (*backward)(const Backward&, BackwardBlock&, const BackwardLayout&, float* scratch);
  // Computes a bundle's partial result over some of its keys, of which there may be none.
  void (*decode)(const Attention&, const Bundle&, Range keys, const DecodeLayout&, float* scratch,
                 float* partial);
  // Merges `count` consecutive partial results, in order, and writes out and lse.
  void (*merge)(const Attention&, const Bundle&, const DecodeLayout&, const float* partials,
                int count);
  // The same two for a wide bundle. The second overwrites the first partial result.
  void (*decode_wide)(const Attention&, const Bundle&, Range keys, const DecodeLayout&,
                      float* scratch, float* partial);
  void (*merge_wide)(const Attention&, const Bundle&, const DecodeLayout&, float* scratch,
                     float* partials, int count);
  void (*summarize)(const Summarize&, int batch, const Sequence&, int block, int head);
  // Writes best_blocks entries for each row.
  void (*rank_blocks)(const Select&, const Block&, const SelectLayout&, float* scratch, Ranked*);
  void (*softmax_matmul)(const SoftmaxMatmul&, const ScoreBlock&, float* scratch);
  void (*softmax_block)(const RowSoftmax&, const RowBlock&, float* scratch);
  PieceTotals (*weigh_piece)(const Slice& scores, float scale, float* weights);
  // These two work on whole vectors of their fp32 arrays, and the first overwrites `from`.
  void (*write_scaled)(const Slice& to, float* from, float factor);
  void (*add_scaled)(float* sums, const float* from, int count, float factor);
  // Convert floating-point numbers to and from packed fp32.
  void (*read)(const Slice& from, float* to);
  void (*write)(const Slice& to, const float* from);
  // Row i of `to` is column i of `from`. The types are as in a Copy. `next` is prefetched.
  void (*copy_transposed)(const Sheet& to, const Sheet& from, const Sheet& next);
  // The quantiser's work on a row minus `means`. The arrays hold whole vectors.
  void (*measure)(const Slice& row, const float* means, float magnitude_of_nan, float* amax);
  void (*encode)(const Slice& row, const float* means, const float* factors, const Slice& codes);
  // Finds what Append::token_faults holds for a token.
  Fault (*scan_token)(const Append&, int batch, int token);
  void (*append)(const Append&, const Addition&, Range tokens);
};

extern const Kernels kPortableKernels;
extern const Kernels kNeonKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;
extern const Kernels kAmxKernels;

}  // namespace flashattn::cpu
