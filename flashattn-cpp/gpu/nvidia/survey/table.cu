// Reads a mask or a bias at memory speed. A warp takes a row of cells by a span of keys, four
// queries at a time, and a lane 16 keys of one of them.
#include "common/sequence.h"
#include "gpu/device/launch.cuh"
#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/survey/survey.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kWarps = 4;
constexpr int kPieceKeys = 16;
constexpr int kRowLanes = Survey::kSpan / kPieceKeys;
constexpr int kCellLanes = Survey::kCell / kPieceKeys;
constexpr int kRowsAtOnce = kLanes / kRowLanes;

// A bit for each of a lane's keys in a row.
struct Piece {
  uint32_t shown = 0;
  uint32_t high = 0;
  uint32_t changed = 0;
};

template <Type kType>
struct Elements {
  static constexpr int kBytes = bytes_of(kType);
  using Bits =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  uint32_t words[kPieceKeys * kBytes / 4];

  FA_DEVICE void load_aligned(const Bits* first) {
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      const uint4 x = __ldg(reinterpret_cast<const uint4*>(first) + i);
      words[4 * i] = x.x, words[4 * i + 1] = x.y, words[4 * i + 2] = x.z, words[4 * i + 3] = x.w;
    }
  }

  FA_DEVICE void load(const Bits* first, int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < kPieceKeys; ++i) {
      const uint32_t x = load_if(i < count, first + i * stride) << (i * kBytes % 4 * 8);
      words[i * kBytes / 4] = i * kBytes % 4 == 0 ? x : words[i * kBytes / 4] | x;
    }
  }

  FA_DEVICE Piece classify() const {
    Piece piece;
    if constexpr (kType == Type::kBool) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The top bit of each byte that is not 0, and then those four side by side.
        const uint32_t tops = (((words[i] & 0x7F7F7F7F) + 0x7F7F7F7F) | words[i]) & 0x80808080;
        piece.shown |= tops * 0x00204081 >> 28 << (4 * i);
      }
      piece.high = piece.shown;
      piece.changed = ~piece.shown;
    } else {
#pragma unroll
      for (int i = 0; i < kPieceKeys; ++i) {
        const uint32_t bits = words[i * kBytes / 4] >> (i * kBytes % 4 * 8);
        const float x = kBytes == 4 ? bit_cast<float>(bits) : unpack<kType>(bits);
        if (x != -kInfinity) piece.shown |= 1U << i;
        if (!(x < kLowBias)) piece.high |= 1U << i;
        if (x != 0) piece.changed |= 1U << i;
      }
    }
    return piece;
  }
};

// How the warps divide a table.
struct Regions {
  int spans;
  int cell_rows;
  int heads;
  int sequences;
  int keys;           // that the table has room for
  bool shares_spans;  // whether several warps find seen keys in one

  FA_INLINE int64_t count() const { return int64_t{spans} * cell_rows * heads * sequences; }
};

template <Type kType>
class RegionReader {
 public:
  FA_DEVICE RegionReader(const Attention& a, const Regions& regions, int64_t region)
      : a_(a), table_(kIsMask ? a.mask : a.bias), regions_(regions) {
    const auto take_digit = [&](int base) {
      const auto digit = static_cast<int>(region % base);
      region /= base;
      return digit;
    };
    key_ = take_digit(regions.spans) * Survey::kSpan + lane_index() % kRowLanes * kPieceKeys;
    first_query_ = take_digit(regions.cell_rows) * Survey::kCell;
    head_ = take_digit(regions.heads);
    batch_ = static_cast<int>(region);
    const Sequence s = read_sequence(a, batch_);
    const int queries = table_.token_stride != 0 ? s.q_len : lesser(s.q_len, 1);
    rows_ = lesser(queries - first_query_, Survey::kCell);
    existing_ = (1U << clamped(s.k_len - key_, 0, kPieceKeys)) - 1;
  }

  FA_DEVICE void run() {
    if (rows_ <= 0 || !any_lane(existing_ != 0)) return;
    if (kIsMask || !is_dense_bias()) read_rows();
    write_cells();
    if (has_one_table(a_)) write_seen();
  }

 private:
  static constexpr bool kIsMask = kType == Type::kBool;
  static constexpr int kBatch = 8 / bytes_of(kType);  // the rows that a lane has in flight
  using Bits = typename Elements<kType>::Bits;

  FA_DEVICE const Bits* address(int row) const {
    return table_.row<const Bits>(batch_, first_query_ + row, head_) + key_ * table_.channel_stride;
  }

  FA_DEVICE Piece read(int row) const {
    Elements<kType> elements;
    elements.load(address(row), table_.channel_stride, regions_.keys - key_);
    return elements.classify();
  }

  // Whether the lanes that have a cell's keys of one row have any bit.
  FA_DEVICE static bool any_in_cell(uint32_t bits) {
    return (ballot(bits != 0) >> (lane_index() / kCellLanes * kCellLanes) & 0xF) != 0;
  }

  // If the first row shows all keys and has a bias for both cells, the others can change nothing.
  FA_DEVICE bool is_dense_bias() {
    const Piece piece = read(0);
    const bool has_terms = any_in_cell(piece.high & piece.changed & existing_);
    if (any_lane(existing_ != 0 && (!has_terms || (existing_ & ~piece.shown) != 0))) return false;
    findings_ = Survey::kHigh | Survey::kChanged | Survey::kUnanchored;
    seen_ = existing_;
    return true;
  }

  // Rows past the last repeat it.
  FA_DEVICE void read_rows() {
    const auto row_at = [&](int first) {
      return lesser(first + lane_index() / kRowLanes, rows_ - 1);
    };
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(address(0)) | table_.token_stride * sizeof(Bits);
    const bool aligned = all_lanes(table_.channel_stride == 1 && offsets % 16 == 0 &&
                                   key_ + kPieceKeys <= regions_.keys);
    int first = 0;
#pragma unroll 1
    for (; aligned && first + kRowsAtOnce < rows_; first += kBatch * kRowsAtOnce) {
      Elements<kType> elements[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        elements[i].load_aligned(address(row_at(first + i * kRowsAtOnce)));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add(row_at(first + i * kRowsAtOnce), elements[i].classify());
    }
#pragma unroll 2
    for (; first < rows_; first += kRowsAtOnce) add(row_at(first), read(row_at(first)));
  }

  FA_DEVICE void add(int row, const Piece& piece) {
    if (kIsMask && (table_.channel_stride != 0 || key_ < Survey::kSpan)) {
      uint32_t& word = a_.survey.mask_word(batch_, head_, first_query_ + row, key_);
      reinterpret_cast<uint16_t*>(&word)[lane_index() % 2] = piece.shown;
    }
    seen_ |= piece.shown & existing_;
    if ((piece.high & existing_) != 0) findings_ |= Survey::kHigh;
    if ((piece.changed & existing_) != 0) findings_ |= Survey::kChanged;
    if constexpr (!kIsMask) {
      if ((piece.shown & ~piece.high & existing_) != 0) findings_ |= Survey::kLow;
      if (!any_in_cell(piece.high & existing_)) findings_ |= Survey::kUnanchored;
    }
  }

  FA_DEVICE void write_cells() const {
    const int shift = lane_index() % kRowLanes / kCellLanes * 8;
    const uint32_t both = or_of_lanes(findings_ << shift);
    const Rows& cells = kIsMask ? a_.survey.mask_cells : a_.survey.bias_cells;
    if (lane_index() < kRowLanes && lane_index() % kCellLanes == 0)
      Survey::cell(cells, batch_, head_, first_query_, key_) = both >> shift;
  }

  FA_DEVICE void write_seen() const {
    uint32_t word = seen_ << (lane_index() % 2 * kPieceKeys);
    word |= shuffle_xor(word, 1);
#pragma unroll
    for (int apart = kRowLanes; apart < kLanes; apart *= 2) word |= shuffle_xor(word, apart);
    if (lane_index() >= kRowLanes || lane_index() % 2 != 0) return;
    uint32_t* const seen = a_.survey.seen_words(batch_, head_ / a_.survey.group) + key_ / 32;
    if (!regions_.shares_spans) {
      *seen = word;
    } else if (word != 0) {
      atomicOr(seen, word);
    }
  }

  const Attention& a_;
  const Rows& table_;
  const Regions& regions_;
  int batch_;
  int head_;
  int first_query_;
  int rows_;
  int key_;            // the lane's first
  uint32_t existing_;  // which of the lane's keys are in the sequence
  uint32_t findings_ = 0;
  uint32_t seen_ = 0;
};

template <Type kType>
__global__ void __launch_bounds__(kWarps* kLanes, 5)
    table_kernel(const __grid_constant__ Attention a, const __grid_constant__ Regions regions) {
  if (warp_index() == 0) prefetch_parameters(a);
  await_predecessor();
  for (int64_t region = int64_t{blockIdx.x} * kWarps + warp_index(); region < regions.count();
       region += int64_t{gridDim.x} * kWarps) {
    RegionReader<kType>(a, regions, region).run();
  }
}

}  // namespace

void read_table(const Queue& queue, const Attention& a, bool is_mask) {
  const Rows& table = is_mask ? a.mask : a.bias;
  const Rows& cells = is_mask ? a.survey.mask_cells : a.survey.bias_cells;
  const int cell_rows = cells.token_stride != 0 ? ceil_div(a.survey.queries, Survey::kCell) : 1;
  const int heads = cells.head_stride != 0 ? a.q_heads : 1;
  const Regions regions{ceil_div(a.survey.keys, Survey::kSpan),
                        cell_rows,
                        heads,
                        cells.batch_stride != 0 ? a.batch : 1,
                        a.survey.keys,
                        cell_rows > 1 || (heads > 1 && a.group() > 1)};
  if (regions.shares_spans && has_one_table(a)) clear_seen_keys(queue, a);
  const int64_t blocks =
      lesser<int64_t>(ceil_div<int64_t>(regions.count(), kWarps), kMostGridBlocks);
  const auto start =
      table.type == Type::kBool   ? launch<table_kernel<Type::kBool>, Attention, Regions>
      : table.type == Type::kBf16 ? launch<table_kernel<Type::kBf16>, Attention, Regions>
      : table.type == Type::kFp16 ? launch<table_kernel<Type::kFp16>, Attention, Regions>
                                  : launch<table_kernel<Type::kFp32>, Attention, Regions>;
  start(queue, {static_cast<int>(blocks), kWarps * kLanes}, a, regions);
}

}  // namespace flashattn::gpu::nvidia
