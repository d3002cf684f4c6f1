// A KeyFragment is 16 keys or values of one head in a wave's registers; a KeyTile is one in LDS.
#pragma once

#include "common/sequence.h"
#include "gpu/amd/mfma/matrix.cuh"
#include "gpu/kernels/row_offsets.h"

namespace flashattn::gpu::amd {

// Where a key lies. A lane looks it up one step before the load, and does not use the result until
// then, which hides the page table's latency.
struct KeyPlace {
  Slot slot;
  bool wanted;

  // `keys` are those of the sequence that may be read.
  FA_DEVICE static KeyPlace of(const Attention& a, int batch, int k_start, int key, Range keys) {
    if (!keys.contains(key)) return {};
    return {a.pages.slot(batch, k_start + key), true};
  }

  FA_DEVICE bool exists(const Attention& a) const {
    const unsigned pages = a.pages.count;
    return wanted && static_cast<unsigned>(slot.page) < (a.pages ? pages : UINT32_MAX);
  }

  // As row_offsets.h describes it.
  template <int kElementBytes>
  FA_DEVICE uint32_t offset(const Attention& a, const Rows& t) const {
    const auto chunks = [](uint64_t stride) {
      return static_cast<uint32_t>(stride / (16 / kElementBytes));
    };
    const uint32_t row = slot.page * chunks(t.batch_stride) + slot.token * chunks(t.token_stride);
    return row | (exists(a) ? 0 : kNoRow);
  }
};

// Lane i has a number for a step's i-th key. This gives those of the lane's four in a fragment.
template <class Number>
FA_DEVICE Vector<Number, 4> of_own_keys(Number x, int fragment = 0) {
  const int first = fragment * kSide + 4 * lane_group();
  Vector<Number, 4> own;
#pragma unroll
  for (int e = 0; e < 4; ++e) own[e] = shuffle(x, first + e);
  return own;
}

// A row is cut into panels, and a panel into a piece for each column.
template <int kChannels>
struct Panels {
  static constexpr int kPiece = kChannels == 64 ? 4 : 8;
  static constexpr int kPanel = kSide * kPiece;
  static constexpr int kCount = ceil_div(kChannels, kPanel);
};

// A lane has its column's pieces of the four keys of its group. Neighbouring lanes therefore read
// neighbouring bytes, and values can be transposed without leaving their lane.
template <int kChannels, int kBits = 16>
struct KeyFragment : Panels<kChannels> {
  using Panels<kChannels>::kPiece;
  using Panels<kChannels>::kPanel;
  using Panels<kChannels>::kCount;
  static constexpr int kPieceBytes = kPiece * kBits / 8;
  using Piece = Words<ceil_div(kPieceBytes, 4)>;

  Piece pieces[kCount][4];

  // row(e) is where the lane's e-th key begins, if exists(e). Missing rows, and channels past
  // `channels`, become zeros.
  template <class Exists, class Row>
  FA_DEVICE void load(int channels, const Exists& exists, const Row& row) {
    const int column = lane_column();
#pragma unroll
    for (int e = 0; e < 4; ++e) {
#pragma unroll
      for (int panel = 0; panel < kCount; ++panel) {
        pieces[panel][e] = 0;
        if (!exists(e) || panel * kPanel + column * kPiece >= channels) continue;
        const uint8_t* source = row(e) + (panel * kSide + column) * kPieceBytes;
        if constexpr (kPieceBytes == 2) {
          pieces[panel][e] = *reinterpret_cast<const uint16_t*>(source);
        } else {
          pieces[panel][e] = *reinterpret_cast<const Piece*>(source);
        }
      }
    }
  }

  // `t` is the call's k or v.
  FA_DEVICE void load(const Attention& a, const Rows& t, int head, int channels, KeyPlace place,
                      int fragment) {
    constexpr int kElementBytes = ceil_div(kBits, 8);
    const auto* origin = static_cast<const uint8_t*>(t.data) + head * t.head_stride * kElementBytes;
    const Words<4> offsets = of_own_keys(place.offset<kElementBytes>(a, t), fragment);
    load(
        channels, [&](int e) { return offsets[e] != kNoRow; },
        [&](int e) { return origin + uint64_t{offsets[e]} * 16; });
  }

  // Two operands A of V^T: the channels 2 * pair and 2 * pair + 1 of the lane's pieces.
  FA_DEVICE Words<4> transposed(int pair) const {
    static_assert(kBits == 16);
    const Piece(&keys)[4] = pieces[pair / (kPiece / 2)];
    const int i = pair % (kPiece / 2);
    return {low_halves(keys[0][i], keys[1][i]), low_halves(keys[2][i], keys[3][i]),
            high_halves(keys[0][i], keys[1][i]), high_halves(keys[2][i], keys[3][i])};
  }
};

// From here each lane reads its column's key. A row's 16-byte chunks are XOR-swizzled by the row
// number, which avoids bank conflicts.
template <int kChannels>
class KeyTile {
 public:
  FA_DEVICE void store(const KeyFragment<kChannels>& fragment) {
    using Shape = KeyFragment<kChannels>;
    constexpr int kInChunk = 8 / Shape::kPiece;
    const int first_row = 4 * lane_group();
    const int column = lane_column();
#pragma unroll
    for (int panel = 0; panel < Shape::kCount; ++panel) {
      const unsigned piece = panel * kSide + column;
      if (piece >= kChunks * kInChunk) continue;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        auto* chunk = &chunks_[index(first_row + e, piece / kInChunk)];
        reinterpret_cast<typename Shape::Piece*>(chunk)[piece % kInChunk] =
            fragment.pieces[panel][e];
      }
    }
  }

  // Two operands A of K: eight of the 32 channels from 32 * pair on.
  FA_DEVICE Words<4> operands(int pair, unsigned lane) const {
    return chunks_[index(lane % kSide, 4 * pair + lane / kSide)];
  }

 private:
  static constexpr unsigned kChunks = kChannels / 8;
  static constexpr unsigned kPermuted = kChunks % 16 == 0 ? 16 : 8;

  FA_DEVICE static unsigned index(unsigned row, unsigned chunk) {
    return row * kChunks + chunk / kPermuted * kPermuted + (chunk ^ row) % kPermuted;
  }

  Words<4> chunks_[kSide * kChunks];
};

}  // namespace flashattn::gpu::amd
