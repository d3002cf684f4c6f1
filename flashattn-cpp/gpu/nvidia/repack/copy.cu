#include <type_traits>

#include "common/sequence.h"
#include "gpu/device/items.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/nvidia/repack/copy.h"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 3;  // blocks on a multiprocessor
constexpr int kAtOnce = 4;    // the octets (8 channels) of a thread

// A piece is the tokens that a thread block takes at a time.
struct Cut {
  Divisor head_octets;
  Divisor token_octets;
  Divisor piece_tokens;
};

// An octet's place in both tensors.
template <class Given, class Packed>
struct Place {
  Given* given;
  Packed* packed;
  int channels;  // that exist from there on; none if it is not copied
};

template <class Number>
struct alignas(16) Octet {
  Number numbers[8];

  // Calls use(word, its place in the caller's tensor) for those that exist. A Word is one number,
  // or four contiguous ones.
  template <class Word, class Use>
  FA_DEVICE void for_each(Number* given, int channels, int64_t channel_stride, const Use& use) {
    constexpr int kWordChannels = sizeof(Word) / sizeof(Number);
#pragma unroll
    for (int c = 0; c < 8; c += kWordChannels) {
      Number* const first = given + (kWordChannels == 1 ? c * channel_stride : c);
      if (c < channels) use(*reinterpret_cast<Word*>(numbers + c), *reinterpret_cast<Word*>(first));
    }
  }

  template <class To>
  FA_DEVICE Octet<To> as() const {
    if constexpr (std::is_same_v<To, Number>) {
      return *this;
    } else if constexpr (std::is_same_v<To, float>) {
      Octet<float> wide;
#pragma unroll
      for (int i = 0; i < 8; ++i) wide.numbers[i] = from_bf16(numbers[i]);
      return wide;
    } else {
      const auto pair = [&](int i) { return pack<Type::kBf16>(numbers[i], numbers[i + 1]); };
      return bit_cast<Octet<To>>(uint4{pair(0), pair(2), pair(4), pair(6)});
    }
  }
};

FA_DEVICE Range tokens_of(const Attention& a, const Repacking& t, int entry) {
  if (t.which == Tokens::kAll) return {0, t.tokens};
  const Range queries = read_queries(a, entry);
  if (t.which == Tokens::kQueries) return queries;
  return queries.size() > 0 ? read_keys(a, entry) : Range{0, 0};
}

template <class Given, class Packed>
FA_DEVICE Place<Given, Packed> place_of(const Attention& a, const Repacking& t, const Cut& cut,
                                        int entry, int token, int octet) {
  Slot given{entry, token};
  Slot packed = given;
  if (t.table) {
    given = a.pages.slot(entry, token);
    int32_t* const own = &t.table.at(entry, token / a.pages.size);
    const bool exists = a.pages.exists(given.page);
    packed = {static_cast<int>(own - t.table.data), given.token};
    if (octet == 0 && given.token == 0) *own = exists ? packed.page : -1;
    if (!exists) return {};
  }
  const int head = octet / cut.head_octets;
  const int channel = octet % cut.head_octets * 8;
  return {t.given.row<Given>(given.page, given.token, head) + channel * t.given.channel_stride,
          t.packed.row<Packed>(packed.page, packed.token, 0) + 8 * octet, t.channels - channel};
}

template <class Given, class Word, class Packed, bool kPacks>
FA_DEVICE void copy_piece(const Attention& a, const Repacking& t, const Cut& cut, int entry,
                          Range tokens) {
  const int count = tokens.size() * cut.token_octets;
  const int64_t stride = t.given.channel_stride;
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kAtOnce * kThreads) {
    Place<Given, Packed> at[kAtOnce] = {};
    Octet<Given> octets[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int i = first + n * kThreads;
      if (i < count)
        at[n] = place_of<Given, Packed>(a, t, cut, entry, tokens.begin + i / cut.token_octets,
                                        i % cut.token_octets);
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (kPacks) {
        octets[n].template for_each<Word>(at[n].given, at[n].channels, stride,
                                          [](Word& own, Word& given) { own = given; });
      } else if (at[n].channels > 0) {
        octets[n] = reinterpret_cast<Octet<Packed>*>(at[n].packed)->template as<Given>();
      }
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (!kPacks) {
        octets[n].template for_each<Word>(at[n].given, at[n].channels, stride,
                                          [](Word& own, Word& given) { given = own; });
      } else if (at[n].channels > 0) {
        *reinterpret_cast<Octet<Packed>*>(at[n].packed) = octets[n].template as<Packed>();
      }
    }
  }
}

template <class Given, class Word, class Packed, bool kPacks>
__global__ void __launch_bounds__(kThreads, kResident)
    repack_kernel(const __grid_constant__ Attention a, const __grid_constant__ Repacking t,
                  const __grid_constant__ Cut cut) {
  await_predecessor();
  const auto pieces = [&](int entry) {
    return ceil_div(tokens_of(a, t, entry).size(), cut.piece_tokens);
  };
  for_each_item(t.entries, pieces, [&](int entry, int64_t piece) {
    const Range all = tokens_of(a, t, entry);
    const int first = all.begin + static_cast<int>(piece) * cut.piece_tokens;
    copy_piece<Given, Word, Packed, kPacks>(a, t, cut, entry,
                                            {first, lesser(first + cut.piece_tokens, all.end)});
  });
}

template <class Given, class Quad, class Packed, bool kPacks>
void launch_copy(const Queue& queue, const Attention& a, const Repacking& t) {
  const int head_octets = ceil_div(t.channels, 8);
  const int token_octets = t.heads * head_octets;
  const Cut cut{head_octets, token_octets, greater(kAtOnce * kThreads / token_octets, 1)};
  const int64_t pieces = int64_t{t.entries} * ceil_div(t.tokens, cut.piece_tokens);
  const Grid grid{static_cast<int>(clamped<int64_t>(pieces, 1, kResident * queue.multiprocessors)),
                  kThreads};
  const Rows& given = t.given;
  const int64_t steps = given.batch_stride | given.token_stride | given.head_stride | t.channels;
  const uint64_t bytes = reinterpret_cast<uintptr_t>(given.data) | sizeof(Given) * steps;
  if (given.channel_stride == 1 && bytes % sizeof(Quad) == 0) {
    launch<repack_kernel<Given, Quad, Packed, kPacks>>(queue, grid, a, t, cut);
  } else {
    launch<repack_kernel<Given, Given, Packed, kPacks>>(queue, grid, a, t, cut);
  }
}

template <bool kPacks>
void copy_rows(const Queue& queue, const Attention& a, const Repacking& t) {
  if (t.given.type != Type::kFp32) {
    launch_copy<uint16_t, uint2, uint16_t, kPacks>(queue, a, t);
  } else if (t.packed.type == Type::kFp32) {
    launch_copy<float, float4, float, kPacks>(queue, a, t);
  } else {
    launch_copy<float, float4, uint16_t, kPacks>(queue, a, t);
  }
}

}  // namespace

void pack_rows(const Queue& queue, const Attention& a, const Repacking& tensor) {
  copy_rows<true>(queue, a, tensor);
}

void unpack_rows(const Queue& queue, const Attention& a, const Repacking& tensor) {
  copy_rows<false>(queue, a, tensor);
}

}  // namespace flashattn::gpu::nvidia
