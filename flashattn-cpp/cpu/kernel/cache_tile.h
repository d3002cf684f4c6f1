// A tile of keys or values that decoding reads in place, from the KV cache.
#pragma once

#include "cpu/kernel/dequantise.h"

namespace flashattn::cpu::FA_TARGET {

inline constexpr int kVectorKeys = kLanes / kQuadRows;
inline constexpr int kScoreVectors = kDecodeKeys / kVectorKeys;
// A product takes all heads through this many keys of a tile, a "pass", and then through the next.
// One head's rows fall into the same sets of the L1 cache, and more would evict each other.
inline constexpr int kPassKeys = 8;
inline constexpr int kPassVectors = kPassKeys / kVectorKeys;

// One chunk of channels for each row of a quad. Queries and outputs are arrays of these.
struct QuadChunk {
  Chunk row[kQuadRows];
};

// The cache slots of a tile's keys. A short tile repeats its last.
struct TileSlots {
  Slot slots[kDecodeKeys];
  int count;
  int batch;
  int first_key;  // within its sequence

  FA_INLINE void assign(const Attention& a, const Bundle& bundle, Range keys) {
    count = lesser(keys.size(), kDecodeKeys);
    if (count == 0) return;
    batch = bundle.batch;
    first_key = keys.begin;
    const int first = bundle.sequence.k_start + keys.begin;
    Slot slot = a.pages.slot(bundle.batch, first);
    for (int i = 0; i < kDecodeKeys; ++i) {
      slots[i] = slot;
      if (i + 1 >= count) continue;
      if (++slot.token == a.pages.size && a.pages) slot = a.pages.slot(bundle.batch, first + i + 1);
    }
  }

  // Puts the first of the keys whose bits are set in the place of the others.
  FA_INLINE void keep_only(uint32_t keys) {
    const Slot stand_in = slots[__builtin_ctz(keys)];
    for (int i = 0; i < kDecodeKeys; ++i) slots[i] = (keys >> i & 1) != 0 ? slots[i] : stand_in;
  }

  // With indices: takes the next keys that `entries` of the bundle's list name.
  FA_INLINE void gather(const Attention& a, const Bundle& bundle, Range& entries) {
    batch = bundle.batch;
    first_key = entries.begin;
    count = bundle.gather(a, entries, kDecodeKeys, slots);
    for (int i = count; count > 0 && i < kDecodeKeys; ++i) slots[i] = slots[count - 1];
  }
};

// Prefetches the next product's rows, one cache line for each line that this product reads, since a
// burst would stall it. Products go head by head; this goes in address order, token by token, in
// two streams, which memory serves fastest. It fills L2, as a tile's heads may not fit L1, unless
// they are quantised.
class Lookahead {
 public:
  // The start of each contiguous run of bytes. The streams' runs alternate.
  using Runs = const char * [kDecodeKeys * kMaxBundleRows / kQuadRows];

  FA_INLINE Lookahead(const Rows& t, int channels, const TileSlots& tile, Range heads, Runs& runs) {
    constexpr int kStreamKeys = kDecodeKeys / kStreams;
    const ptrdiff_t row_bytes = ptrdiff_t{elements_of(t.type, channels)} * bytes_of(t.type);
    const ptrdiff_t head_bytes = t.head_stride * bytes_of(t.type);
    const ptrdiff_t token_runs = head_bytes == row_bytes ? 1 : heads.size();
    for (int i = 0; i < kDecodeKeys; ++i) {
      const Slot slot = tile.slots[i];
      const char* const first =
          static_cast<const char*>(row_of(t, slot.page, slot.token, heads.begin, 0).data);
      const char** const stream = runs + i % kStreamKeys * token_runs * kStreams + i / kStreamKeys;
      for (ptrdiff_t h = 0; h < token_runs; ++h) stream[h * kStreams] = first + h * head_bytes;
    }
    runs_ = runs;
    last_ = runs + kDecodeKeys * token_runs - kStreams;
    run_bytes_ = head_bytes == row_bytes ? heads.size() * row_bytes : row_bytes;
  }

  // Call it in each of the kTurns iterations of an unrolled loop, which read kChunks each.
  template <Type kType, int kTurns, int kChunks>
  FA_INLINE void step(int turn) {
    constexpr int kBytes = kChunks * chunk_bytes(kType);
    constexpr int kLocality = is_quantised(kType) || kAlwaysFillsL1 ? 3 : 2;
    constexpr int kLines = round_up(ceil_div(kTurns * kBytes, kLineBytes), kStreams);
    FA_UNROLL
    for (int line = turn * kLines / kTurns; line < (turn + 1) * kLines / kTurns; ++line) {
      __builtin_prefetch(runs_[line % kStreams] + offset_, 0, kLocality);
      if (line % kStreams == kStreams - 1) advance();
    }
  }

 private:
  // At the end, the last runs repeat.
  FA_INLINE void advance() {
    offset_ += kLineBytes;
    if (__builtin_expect(offset_ < run_bytes_, 1)) return;
    offset_ = 0;
    if (runs_ != last_) runs_ += kStreams;
  }

  // Zen 5, whose instruction set this is, is up to a tenth faster so.
#if FA_BF16_DOT && !defined(FA_TMM)
  static constexpr bool kAlwaysFillsL1 = true;
#else
  static constexpr bool kAlwaysFillsL1 = false;
#endif
  static constexpr int kStreams = 2;
  static constexpr int kLineBytes = 64;

  const char* const* runs_;
  const char* const* last_;
  ptrdiff_t run_bytes_;
  ptrdiff_t offset_ = 0;
};

// A call's keys or its values.
struct CacheSide {
  const Attention& a;
  const Rows& cache;
  const Quantisation& quantisation;
  const BlockScales& scales;
  int channels;

  static FA_INLINE CacheSide keys(const Attention& a) {
    return {a, a.k, a.k_quantisation, a.k_scales, a.head_size};
  }

  static FA_INLINE CacheSide values(const Attention& a) {
    return {a, a.v, a.v_quantisation, a.v_scales, a.value_size};
  }

  // Quantised latent rows are staged, so as to dequantise them once for both products. So are rows
  // whose scales cannot be taken out of the products, and fp8 with zero points.
  FA_INLINE bool is_read_in_place() const {
    if (!has_chunks(cache, quantisation, channels) || scales.factors.data != nullptr) return false;
    if (!is_quantised(cache.type)) return true;
    return !a.values_from_keys &&
           !(scaled_by_token(a, quantisation.scales) && quantisation.scales.channel_stride != 0) &&
           (is_quantised_integer(cache.type) || quantisation.zeros.data == nullptr);
  }

  // The type to call CacheTile::chunk with.
  FA_INLINE Type type_read() const { return is_read_in_place() ? cache.type : Type::kFp32; }

  // Where the last chunk starts. In place it ends with the row, and may overlap the one before.
  FA_INLINE int last_chunk() const {
    return is_read_in_place() ? channels - kChunk : round_up(channels, kChunk) - kChunk;
  }
};

// One head's rows of a tile. The products convert them to fp32 in registers, or else read an fp32
// copy in `staging`. In place they leave out the scales, which multiply far fewer numbers: those of
// channels the queries or the outputs, and those of keys the scores or the weights.
class CacheTile {
 public:
  FA_INLINE CacheTile(const CacheSide& side, float* staging)
      : cache_(side.cache),
        quantisation_(side.quantisation),
        scales_(side.scales),
        staging_(side.is_read_in_place() ? nullptr : staging),
        channels_(side.channels),
        last_chunk_(side.last_chunk()),
        has_key_scales_(is_quantised(type()) && scaled_by_token(side.a, quantisation_.scales)),
        has_key_zeros_(scaled_by_token(side.a, quantisation_.zeros)),
        zero_mask_(quantisation_.zeros.channel_stride != 0 ? SIZE_MAX : 0) {
    const ptrdiff_t pitch = round_up(channels_, kChunk);
    for (int i = 0; i < kDecodeKeys && staging_ != nullptr; ++i) {
      rows_[i] = reinterpret_cast<const char*>(staging_ + i * pitch);
    }
  }

  // For values that are part of `keys`, in a bundle of one head.
  FA_INLINE void reuse_staging(const CacheTile& keys) {
    is_staged_by_keys_ = staging_ != nullptr && keys.staging_ != nullptr;
    for (int i = 0; i < kDecodeKeys && is_staged_by_keys_; ++i) rows_[i] = keys.rows_[i];
  }

  FA_INLINE Type type() const { return staging_ == nullptr ? cache_.type : Type::kFp32; }
  FA_INLINE int chunks() const { return ceil_div(channels_, kChunk); }
  FA_INLINE ptrdiff_t first_channel(ptrdiff_t chunk) const {
    return lesser(chunk * kChunk, last_chunk_);
  }

  FA_INLINE void advance(const TileSlots& tile, const TileSlots& next, Range heads) {
    for (int i = 0; i < kDecodeKeys && staging_ == nullptr; ++i) {
      rows_[i] = static_cast<const char*>(
          row_of(cache_, tile.slots[i].page, tile.slots[i].token, 0, 0).data);
    }
    if (has_key_scales_) gather_scales(tile, next, heads);
  }

  // Selects a head's pass from the tile's key `first` on. Below, keys count from that one.
  FA_INLINE void select(const TileSlots& tile, int head, int first) {
    const ptrdiff_t head_bytes =
        staging_ != nullptr ? 0 : head * cache_.head_stride * bytes_of(cache_.type);
    for (int i = 0; i < kPassKeys; ++i) selected_[i] = rows_[first + i] + head_bytes;
    if (staging_ != nullptr) return stage(tile, head, first);
    selected_scales_ = (head - first_head_) * kDecodeKeys + first;
    if (is_quantised_integer(cache_.type)) select_zeros(tile.slots + first, head);
  }

  // The chunk from `channel` on. bf16 comes as even channels, then odd ones, which needs no
  // shuffle.
  template <Type kType>
  FA_INLINE Chunk chunk(ptrdiff_t key, size_t channel) const {
    const char* const from =
        selected_[key] + channel * bytes_of(kType) / channels_per_element(kType);
    if constexpr (kType == Type::kFp32) {
      return {{load<Floats>(from), load<Floats>(from + sizeof(Floats))}};
    } else if constexpr (kType == Type::kFp16) {
      return {{from_fp16(load<Halves>(from)), from_fp16(load<Halves>(from + sizeof(Halves)))}};
    } else if constexpr (kType == Type::kBf16) {
      const auto pairs = load<Words>(from);
      return {{cast<Floats>(pairs << 16), cast<Floats>(pairs & 0xFFFF0000U)}};
    } else if constexpr (is_quantised_integer(kType)) {
      const Chunk codes = widen_codes<kType>(from);
      const float* const zeros = zero_rows_[key] + (channel & zero_mask_);
      return {
          {codes.vector[0] - load<Floats>(zeros), codes.vector[1] - load<Floats>(zeros + kLanes)}};
    } else {
      return widen_codes<kType>(from);
    }
  }

  // Multiplies a quad's scores or weights of the pass by the selected head's scales of keys.
  FA_INLINE void scale_keys(Floats* scores) const {
    for (ptrdiff_t v = 0; has_key_scales_ && v < kPassVectors; ++v) {
      const float* const scales = key_scales_ + selected_scales_ + v * kVectorKeys;
      scores[v] *= for_each_row(load<Floats>(scales), EachLane{});
    }
  }

  // Multiplies a quad's queries or outputs by a head's scales of channels, and by the codes' unit.
  __attribute__((noinline)) void scale_channels(int batch, int head, QuadChunk* quad) const {
    if (!is_quantised(type())) return;
    float scales[kMaxHeadSize];
    read_factors(has_key_scales_ ? Rows{} : quantisation_.scales, {batch, 0}, head, channels_, 1,
                 scales);
    for (int c = 0; c < chunks(); ++c) {
      for (ptrdiff_t half = 0; half < 2; ++half) {
        const auto scale = load<Floats>(scales + first_channel(c) + half * kLanes);
        for (Chunk& row : quad[c].row) row.vector[half] *= scale * unit_of(cache_.type);
      }
    }
  }

 private:
  // Repeats the number of each of the first keys for the rows of a quad.
  template <int... kLane>
  static FA_INLINE Floats for_each_row(Floats x, std::integer_sequence<int, kLane...> /*lanes*/) {
    return shuffle<(kLane / kQuadRows)...>(x, x);
  }

  // Reads a tile's scales for all heads at once, and prefetches the next tile's.
  __attribute__((noinline)) void gather_scales(const TileSlots& tile, const TileSlots& next,
                                               Range heads) {
    const Rows scales = quantisation_.scales;
    first_head_ = heads.begin;
    for (ptrdiff_t i = 0; i < kDecodeKeys; ++i) {
      const float* const from =
          &number_of(scales, tile.slots[i].page, tile.slots[i].token, heads.begin);
      for (ptrdiff_t h = 0; h < heads.size(); ++h) {
        key_scales_[h * kDecodeKeys + i] = from[h * scales.head_stride];
      }
      const Slot later = next.slots[i];
      __builtin_prefetch(&number_of(scales, later.page, later.token, heads.begin));
      __builtin_prefetch(&number_of(scales, later.page, later.token, heads.end - 1));
    }
  }

  FA_INLINE void select_zeros(const Slot* slots, int head) {
    const Rows& zeros = quantisation_.zeros;
    const auto row_of_key = [&](int i) -> const float* {
      const Slot slot = slots[i];
      if (zero_mask_ != 0) return &number_of(zeros, slot.page, slot.token, head);
      const Floats zero = broadcast(quantisation_.zero(slot, head, 0));
      shared_zeros_[i] = {{zero, zero}};
      return reinterpret_cast<const float*>(shared_zeros_ + i);
    };
    const float* const first = row_of_key(0);
    for (const float*& row : zero_rows_) row = first;
    for (int i = 1; has_key_zeros_ && i < kPassKeys; ++i) zero_rows_[i] = row_of_key(i);
  }

  __attribute__((noinline)) void stage(const TileSlots& tile, int head, int first) {
    if (is_staged_by_keys_) return;
    const ptrdiff_t pitch = round_up(channels_, kChunk);
    for (int i = first; i < first + kPassKeys; ++i) {
      float* const row = staging_ + i * pitch;
      store(row + pitch - kChunk, Chunk{});
      if (scales_.factors.data == nullptr) {
        read_cached(cache_, quantisation_, tile.slots[i], head, channels_, row);
      } else {
        const int key = tile.first_key + lesser(i, tile.count - 1);
        read_cached(cache_, scales_.of(tile.batch, key), tile.slots[i], head, channels_, row);
      }
    }
  }

  const Rows& cache_;
  const Quantisation& quantisation_;
  const BlockScales& scales_;
  float* staging_;
  int channels_;
  ptrdiff_t last_chunk_;
  bool has_key_scales_;
  bool has_key_zeros_;
  size_t zero_mask_;  // 0 if a key's channels share their zero point
  bool is_staged_by_keys_ = false;
  const char* rows_[kDecodeKeys];
  const char* selected_[kPassKeys];
  int first_head_ = 0;
  int selected_scales_ = 0;  // where the pass's start in key_scales_
  float key_scales_[kMaxBundleRows / kQuadRows * kDecodeKeys + kLanes] = {};  // by head, then key
  const float* zero_rows_[kPassKeys];
  Chunk shared_zeros_[kPassKeys];
};

// Puts a chunk's channels into the order in which a CacheTile gives those of `type`.
FA_INLINE Chunk to_order_of(Type type, Chunk x) {
  return type == Type::kBf16 ? deinterleave(x, EachLane{}) : x;
}

FA_INLINE Chunk from_order_of(Type type, Chunk x) {
  return type == Type::kBf16 ? interleave(x.vector[0], x.vector[1], EachLane{}) : x;
}

}  // namespace flashattn::cpu::FA_TARGET
