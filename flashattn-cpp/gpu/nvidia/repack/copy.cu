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
struct Place {
  uint16_t* given;
  uint4* packed;
  int channels;  // that exist from there on; none if it is not copied
};

// The caller's tensor is read and written in Words.
template <class Word>
struct alignas(16) Octet {
  static constexpr int kWordChannels = sizeof(Word) / 2;

  Word words[8 / kWordChannels];

  // Calls use(word, its place in the caller's tensor) for those that exist.
  template <class Use>
  FA_DEVICE void for_each(const Place& at, int64_t channel_stride, const Use& use) {
#pragma unroll
    for (int c = 0; c < 8; c += kWordChannels) {
      uint16_t* const first = at.given + (kWordChannels == 1 ? c * channel_stride : c);
      if (c < at.channels) use(words[c / kWordChannels], *reinterpret_cast<Word*>(first));
    }
  }
};

FA_DEVICE Range tokens_of(const Attention& a, const Repacking& t, int entry) {
  if (t.which == Tokens::kAll) return {0, t.tokens};
  const Range queries = read_queries(a, entry);
  if (t.which == Tokens::kQueries) return queries;
  return queries.size() > 0 ? read_keys(a, entry) : Range{0, 0};
}

FA_DEVICE Place place_of(const Attention& a, const Repacking& t, const Cut& cut, int entry,
                         int token, int octet) {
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
  return {t.given.row<uint16_t>(given.page, given.token, head) + channel * t.given.channel_stride,
          reinterpret_cast<uint4*>(t.packed.row<uint16_t>(packed.page, packed.token, 0)) + octet,
          t.channels - channel};
}

template <class Word, bool kPacks>
FA_DEVICE void copy_piece(const Attention& a, const Repacking& t, const Cut& cut, int entry,
                          Range tokens) {
  const int count = tokens.size() * cut.token_octets;
  const int64_t stride = t.given.channel_stride;
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kAtOnce * kThreads) {
    Place at[kAtOnce] = {};
    Octet<Word> octets[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int i = first + n * kThreads;
      if (i < count)
        at[n] =
            place_of(a, t, cut, entry, tokens.begin + i / cut.token_octets, i % cut.token_octets);
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (kPacks) {
        octets[n].for_each(at[n], stride, [](Word& own, Word& given) { own = given; });
      } else if (at[n].channels > 0) {
        octets[n] = bit_cast<Octet<Word>>(load_once(at[n].packed));
      }
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (!kPacks) {
        octets[n].for_each(at[n], stride, [](Word& own, Word& given) { given = own; });
      } else if (at[n].channels > 0) {
        *at[n].packed = bit_cast<uint4>(octets[n]);
      }
    }
  }
}

template <class Word, bool kPacks>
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
    copy_piece<Word, kPacks>(a, t, cut, entry, {first, lesser(first + cut.piece_tokens, all.end)});
  });
}

template <bool kPacks>
void launch_copy(const Queue& queue, const Attention& a, const Repacking& t) {
  const int head_octets = ceil_div(t.channels, 8);
  const int token_octets = t.heads * head_octets;
  const Cut cut{head_octets, token_octets, greater(kAtOnce * kThreads / token_octets, 1)};
  const int64_t pieces = int64_t{t.entries} * ceil_div(t.tokens, cut.piece_tokens);
  const Grid grid{static_cast<int>(clamped<int64_t>(pieces, 1, kResident * queue.multiprocessors)),
                  kThreads};
  const Rows& given = t.given;
  const int64_t steps = given.batch_stride | given.token_stride | given.head_stride | t.channels;
  const uint64_t bytes = reinterpret_cast<uintptr_t>(given.data) | 2 * steps;
  if (given.channel_stride == 1 && bytes % 8 == 0) {
    launch<repack_kernel<uint2, kPacks>>(queue, grid, a, t, cut);
  } else {
    launch<repack_kernel<uint16_t, kPacks>>(queue, grid, a, t, cut);
  }
}

}  // namespace

void pack_rows(const Queue& queue, const Attention& a, const Repacking& tensor) {
  launch_copy<true>(queue, a, tensor);
}

void unpack_rows(const Queue& queue, const Attention& a, const Repacking& tensor) {
  launch_copy<false>(queue, a, tensor);
}

}  // namespace flashattn::gpu::nvidia
