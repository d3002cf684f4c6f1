// Brings the items into the ring. Each eight lanes of the summers have two rows of a tile.
// Quantised numbers are copied to where their 16-bit ones belong, and widened there by the same
// lane.
#pragma once

#include "cuda/mma.cuh"
#include "sm90/latent/shared.cuh"

namespace flashattn::sm90 {

template <class Config>
class LatentLoader {
 public:
  FA_DEVICE LatentLoader(const Attention& a, LatentShared& shared) : a_(a), shared_(shared) {
    shared_.await_job(0);
  }

  // Starts the copies of the next item, if there is one, as one group.
  FA_DEVICE void start(uint32_t item) {
    const cuda::LatentJob& job = shared_.jobs[job_ % LatentShared::kJobs];
    const int steps = cuda::uniform(job.steps);
    has_keys_ = has_keys_ << 1 | (step_ >= 0);
    if (steps > 0) {
      if (step_ < 0) {
        copy_queries(job.rows, shared_.tile(item));
      } else {
        copy_keys(job, shared_.ring.stage(item));
      }
      if (++step_ < steps) {
        lookups_[0].start(a_, job, key(job, 0));
        lookups_[1].start(a_, job, key(job, 1));
        __syncwarp();
      } else {
        step_ = -1;
        shared_.await_job(++job_);
      }
    }
    cuda::commit_copies();
  }

  // Hands an item to the scorer. `kLater` more have been started since.
  template <int kLater>
  FA_DEVICE void finish(uint32_t item) {
    cuda::await_copies<kLater>();
    if (is_quantised(kCache) && (has_keys_ >> kLater & 1) != 0) {
      __syncwarp();
      widen_keys(shared_.ring.stage(item));
    }
    publish_shared_writes();
    arrive_once(shared_.ring.barrier(item));
  }

  FA_DEVICE void prefetch() {
#ifdef FA_PREFETCH
    const cuda::LatentJob& job = shared_.jobs[job_ % LatentShared::kJobs];
    if (step_ < 0) return;
    for (int j = 0; j < 2; ++j) {
      const auto row = lookups_[j].template finish<kCache>(a_, job, key(job, j));
      const int c = lesser<int>(8 * part(), Row::kChunks - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row.chunks + c));
      if (Row::kChunks > 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(row.chunks + 64));
    }
    __syncwarp();
#endif
  }

 private:
  static constexpr Type kCache = Config::kCache;
  static constexpr int kLatentPanels = kLatentChannels / kPanelColumns;
  using Tile = LatentShared::Tile;
  using Row = cuda::LatentRow<kCache>;

  FA_DEVICE static unsigned part() { return cuda::thread_index() % 8; }
  FA_DEVICE static unsigned half() { return part() / 4; }
  FA_DEVICE static unsigned row(unsigned j) { return cuda::thread_index() / 8 % 32 + 32 * j; }

  FA_DEVICE int key(const cuda::LatentJob& job, int j) const {
    return job.keys.begin + step_ * kLatentKeys + row(j);
  }

  FA_DEVICE static uint4* place(Tile& tile, unsigned j, unsigned group, int panel = 0) {
    return reinterpret_cast<uint4*>(&tile.at(row(0), group)) +
           (j * 32 * Tile::kRowBytes + panel * Tile::kPanelBytes) / 16;
  }

  // Where a lane keeps 16 codes, in one of the two groups that they become. Half of the lanes take
  // the second, so that all fall into different banks.
  FA_DEVICE static unsigned code_group() { return part() % 4 * 2 + half(); }

  // A row's scales wait in a group that no codes take.
  FA_DEVICE static float4* scales_place(Tile& tile, unsigned j) {
    return reinterpret_cast<float4*>(place(tile, j, 1));
  }

  // Copies a row of 16-bit numbers.
  FA_DEVICE void copy_row(Tile& tile, int j, const uint4* latent, const uint4* rotary,
                          bool exists) const {
#pragma unroll
    for (int p = 0; p < kLatentPanels; ++p) {
      cuda::copy_async<16>(place(tile, j, part(), p), latent + part() + 8 * p, exists);
    }
    cuda::copy_async<16>(place(tile, j, part(), kLatentPanels), rotary + part(),
                         exists && a_.head_size > kLatentChannels);
  }

  FA_DEVICE void copy_queries(const TileRows& rows, Tile& tile) const {
#pragma unroll 1
    for (int j = 0; j < 2; ++j) {
      const int own = lesser<int>(row(j), rows.count - 1);
      const auto start = [&](const Rows& t) {
        return reinterpret_cast<const uint4*>(
            t.row<uint16_t>(rows.batch, rows.token(own), rows.head(own)));
      };
      copy_row(tile, j, start(a_.q), start(a_.q_rotary), true);
    }
  }

  FA_DEVICE void copy_keys(const cuda::LatentJob& job, uint32_t stage) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto [chunks, state] = lookups_[j].template finish<kCache>(a_, job, key(job, j));
      __syncwarp();
      const bool exists = state == ListedKey::kFound;
      shared_.states[stage][row(j)] = state;
      if constexpr (is_quantised(kCache)) {
        copy_codes(stage, j, chunks, exists);
      } else {
        copy_row(shared_.tiles[stage], j, chunks, chunks + Row::kFirstRotary, exists);
      }
    }
  }

  FA_DEVICE void copy_codes(uint32_t stage, unsigned j, const uint4* chunks, bool exists) const {
    Tile& tile = shared_.tiles[stage];
#pragma unroll
    for (int p = 0; p < kLatentPanels; p += 2) {
      cuda::copy_async<16>(place(tile, j, code_group(), p + half()), chunks + part() + 4 * p,
                           exists);
    }
    if constexpr (kCache == Type::kMla656) {
      cuda::copy_async<16>(place(tile, j, part(), kLatentPanels),
                           chunks + Row::kFirstRotary + part(), exists);
      if (part() == 0) {
        cuda::copy_async<16>(scales_place(tile, j), chunks + Row::kLatentChunks, exists);
      }
    } else if (half() == j) {
      cuda::copy_async<16>(place(tile, j, code_group(), kLatentPanels),
                           chunks + Row::kFirstRotary + part() % 4,
                           exists && a_.head_size > kLatentChannels);
    }
  }

  FA_DEVICE void widen_keys(uint32_t stage) const {
    Tile& tile = shared_.tiles[stage];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float4 four{1, 1, 1, 1};
      if constexpr (kCache == Type::kMla656) {
        four = *scales_place(tile, j);
        __syncwarp();
      }
      const float scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int p = 0; p < kLatentPanels; p += 2) widen_in_place(tile, j, p + half(), scales[p / 2]);
      if constexpr (kCache == Type::kMla656 && Config::kType != Type::kBf16) {
        uint4& x = *place(tile, j, part(), kLatentPanels);
        constexpr auto convert = cuda::from_bf16_pair<Config::kType>;
        x = {convert(x.x), convert(x.y), convert(x.z), convert(x.w)};
      }
    }
    if constexpr (kCache == Type::kE4m3) widen_in_place(tile, half(), kLatentPanels, 1);
  }

  FA_DEVICE static void widen_in_place(Tile& tile, unsigned j, int panel, float scale) {
    uint4& own = *place(tile, j, code_group(), panel);
    const uint4 codes = own;
    const bool second = half() != 0;
    own = widen(second ? codes.z : codes.x, second ? codes.w : codes.y, scale);
    *place(tile, j, code_group() ^ 1, panel) =
        widen(second ? codes.x : codes.z, second ? codes.y : codes.w, scale);
  }

  FA_DEVICE static uint4 widen(uint32_t low, uint32_t high, float scale) {
    const auto pair = [scale](uint32_t codes) {
      uint32_t x;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x) : "h"(static_cast<uint16_t>(codes)));
      if (kCache == Type::kE4m3 && Config::kType == Type::kFp16) return x;
      return cuda::pack<Config::kType>(cuda::unpack_fp16(x) * scale,
                                       cuda::unpack_fp16(x >> 16) * scale);
    };
    return {pair(low), pair(low >> 16), pair(high), pair(high >> 16)};
  }

  const Attention& a_;
  LatentShared& shared_;
  // The next item is a step of this job, or with -1 its queries.
  uint32_t job_ = 0;
  int step_ = -1;
  uint32_t has_keys_ = 0;  // a bit for each item that was started, the newest lowest
  cuda::KeyLookup lookups_[2];
};

}  // namespace flashattn::sm90
