#include "gpu/device/block.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/nvidia/gather/copy.h"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 4;  // blocks on a multiprocessor
constexpr int kAtOnce = 4;    // the octets (8 channels) of a thread
constexpr int kPieceOctets = kThreads * kAtOnce;

// Gives the sequences of a round their places.
__global__ void __launch_bounds__(kThreads)
    place_kernel(const __grid_constant__ Gather gather, int round) {
  const Attention& a = gather.a;
  await_predecessor();
  int64_t all_before = 0;
  for (int first = 0; first < a.batch; first += kThreads) {
    const int b = first + static_cast<int>(threadIdx.x);
    const Sequence s = b < a.batch ? read_sequence(a, b) : Sequence{};
    const Range seen = s.seen_keys();
    const bool is_long = s.q_len >= gather.least_queries;
    const int first_block = seen.begin / kGatherKeys;
    const int blocks =
        is_long && seen.size() > 0 ? ceil_div(seen.end, kGatherKeys) - first_block : 0;
    int64_t total = 0;
    const int64_t before = all_before + block_prefix_sum<kThreads, int64_t>(blocks, total) - blocks;
    all_before += total;
    if (b >= a.batch) continue;

    const int64_t own_round = lesser<int64_t>(before / gather.quota, gather.rounds - 1);
    const int64_t place = before - own_round * gather.quota;
    const bool fits = is_long && place + blocks <= gather.room;
    const bool is_taken = fits && own_round == round;
    gather.q_len[b] = is_taken ? s.q_len : 0;
    gather.k_len[b] = is_taken ? s.k_len : 0;
    gather.k_start[b] = is_taken ? (static_cast<int>(place) - first_block) * kGatherKeys : 0;
    const int64_t through = before + blocks - int64_t{round} * gather.quota;
    gather.blocks_through[b] = static_cast<int>(clamped<int64_t>(through, 0, gather.room));
    if (round == 0) gather.rest_q_len[b] = fits ? 0 : s.q_len;
  }
}

// Keys or values. A piece is what a thread block copies at once.
struct Side {
  Rows rows;
  Quantisation quantisation;
  uint8_t* target;
  Divisor head_octets;
  Divisor token_octets;
  int pieces;  // of a block of keys
};

struct Octet {
  Slot slot;
  int head;
  int channel;
  bool exists;
};

FA_DEVICE void read_factors(const Rows& t, const Octet& at, float absent, float (&x)[8]) {
  const float* first = t.row<const float>(at.slot.page, at.slot.token, at.head);
  if (t.channel_stride == 0) {
    const float all = t.data != nullptr ? *first : absent;
    for (float& each : x) each = all;
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = first[(at.channel + i) * t.channel_stride];
  }
}

template <Type kCache>
FA_DEVICE void dequantise(const Side& side, const Octet& at, uint4 codes, float (&x)[8]) {
  constexpr int kPacking = 2 * channels_per_element(kCache);
  const Widener<kCache> widen(side.rows.type);
  uint32_t pairs[4];
  widen(codes.x, pairs);
  if constexpr (kPacking == 2) widen(codes.y, pairs + 2);
  float scales[8];
  float zeros[8];
  read_factors(side.quantisation.scales, at, 1, scales);
  read_factors(side.quantisation.zeros, at, 0, zeros);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int c = i / (2 * kPacking) * (2 * kPacking) + i % 2 * kPacking + i / 2 % kPacking;
    const float u = unpack_fp16(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)));
    x[c] = (u + centre_of(side.rows.type) - zeros[c]) * scales[c];
  }
}

// Values too small for fp16 lose no more than the output does. Keys may meet a large scale.
FA_DEVICE bool fits_fp16(const float (&x)[8], bool are_keys) {
  float most = 0;
  for (const float each : x) most = fmaxf(most, fabsf(each));
  return most <= 65504 && !(are_keys && 0 < most && most < 0x1p-14F);
}

template <Type kType>
FA_DEVICE uint4 rounded(const float (&x)[8]) {
  return {pack<kType>(x[0], x[1]), pack<kType>(x[2], x[3]), pack<kType>(x[4], x[5]),
          pack<kType>(x[6], x[7])};
}

// Copies a piece of the workspace's `block`, which sequence b has. Keys that it does not see become
// zeros. kCache is the type that Widener takes, or any of 16 bits.
template <Type kCache>
FA_DEVICE void copy_piece(const Gather& gather, const Side& side, bool are_keys, int b, int block,
                          int piece) {
  const Attention& a = gather.a;
  const Sequence s = read_sequence(a, b);
  const Range seen = s.seen_keys();
  const int first_key = block * kGatherKeys - gather.k_start[b];
  const int first = piece * kPieceOctets + static_cast<int>(threadIdx.x);
  const int octets = kGatherKeys * side.token_octets;

  Octet at[kAtOnce];
  bool good = true;
#pragma unroll
  for (int n = 0; n < kAtOnce; ++n) {
    const int index = first + n * kThreads;
    const int key = first_key + index / side.token_octets;
    const int own = index % side.token_octets;
    const bool wanted = index < octets && seen.contains(key);
    const Slot slot = wanted ? a.pages.slot(b, s.k_start + key) : Slot{};
    at[n] = {slot, own / side.head_octets, own % side.head_octets * 8,
             wanted && (!a.pages || a.pages.exists(slot.page))};
    good &= at[n].exists == wanted;
  }
  uint4 codes[kAtOnce] = {};
#pragma unroll
  for (int n = 0; n < kAtOnce; ++n) {
    const int64_t offset = side.rows.offset(at[n].slot.page, at[n].slot.token, at[n].head) +
                           at[n].channel / channels_per_element(kCache);
    const void* from = static_cast<const uint8_t*>(side.rows.data) + offset * bytes_of(kCache);
    if (!at[n].exists) continue;
    if constexpr (!is_quantised(kCache)) {
      codes[n] = load_once(static_cast<const uint4*>(from));
    } else if constexpr (kCache == Type::kUint4x2) {
      codes[n].x = __ldcs(static_cast<const uint32_t*>(from));
    } else {
      const uint2 words = __ldcs(static_cast<const uint2*>(from));
      codes[n] = {words.x, words.y, 0, 0};
    }
  }
  bool fits = true;
#pragma unroll
  for (int n = 0; n < kAtOnce; ++n) {
    if constexpr (is_quantised(kCache)) {
      float x[8] = {};
      if (at[n].exists) dequantise<kCache>(side, at[n], codes[n], x);
      if (a.q.type == Type::kFp16) fits &= fits_fp16(x, are_keys);
      codes[n] = a.q.type == Type::kFp16 ? rounded<Type::kFp16>(x) : rounded<Type::kBf16>(x);
    }
    const int index = first + n * kThreads;
    if (index < octets)
      reinterpret_cast<uint4*>(side.target)[int64_t{block} * octets + index] = codes[n];
  }
  if (!fits) gather.rest_q_len[b] = s.q_len;
  if (!good) {
    a.faults->raise(Fault::kPageTable, b);
    gather.k_len[b] = 0;
  }
}

struct Sides {
  Side both[2];
  Divisor pieces;
};

__global__ void __launch_bounds__(kThreads, kResident)
    copy_kernel(const __grid_constant__ Gather gather, const __grid_constant__ Sides sides) {
  await_predecessor();
  const int batch = gather.a.batch;
  const int pieces = gather.blocks_through[batch - 1] * sides.pieces;
  for (int index = blockIdx.x; index < pieces; index += gridDim.x) {
    const int block = index / sides.pieces;
    const int b = last_where(batch, [&](int i) { return gather.blocks_through[i - 1] <= block; });
    // The first blocks may be those of a sequence that an earlier round has taken.
    if (gather.q_len[b] == 0) continue;
    const bool are_keys = index % sides.pieces < sides.both[0].pieces;
    const int piece = index % sides.pieces - (are_keys ? 0 : sides.both[0].pieces);
    const Side& side = sides.both[are_keys ? 0 : 1];
    const auto copy = [&](auto cache) {
      copy_piece<decltype(cache)::value>(gather, side, are_keys, b, block, piece);
    };
    if (is_quantised(side.rows.type)) {
      with_widener_type(side.rows.type, copy);
    } else {
      copy(std::integral_constant<Type, Type::kBf16>{});
    }
  }
}

Side side_of(const Attention& a, Rows rows, const Quantisation& quantisation, uint8_t* target,
             int channels) {
  if (keeps_codes(a)) {  // two at a time, as if they were a 16-bit number
    rows = {
        rows.data, Type::kBf16, rows.batch_stride / 2, rows.token_stride / 2, rows.head_stride / 2,
        1};
    channels /= 2;
  }
  const int octets = a.k_heads * channels / 8;
  return {rows,         quantisation, target,
          channels / 8, octets,       ceil_div(kGatherKeys * octets, kPieceOctets)};
}

}  // namespace

void launch_gather(const Queue& queue, const Gather& gather, int round) {
  const Attention& a = gather.a;
  const Side k = side_of(a, a.k, a.k_quantisation, gather.k, a.head_size);
  const Side v = side_of(a, a.v, a.v_quantisation, gather.v, a.value_size);
  const Sides sides{{k, v}, k.pieces + v.pieces};
  const int blocks = lesser(gather.room * sides.pieces, kResident * queue.multiprocessors);
  launch<place_kernel>(queue, {1, kThreads}, gather, round);
  launch<copy_kernel>(queue, {blocks, kThreads}, gather, sides);
}

}  // namespace flashattn::gpu::nvidia
