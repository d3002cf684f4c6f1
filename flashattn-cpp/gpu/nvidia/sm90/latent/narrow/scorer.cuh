// The warpgroup that computes S^T = K Q^T, with 16 keys for each warp.
#pragma once

#include "gpu/nvidia/latent/quantised.cuh"
#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/sm90/latent/narrow/shared.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia::sm90::narrow {

template <Type kCache>
class Scorer {
 public:
  FA_DEVICE Scorer(const Attention& a, Shared<kCache>& shared) : a_(a), shared_(shared) {}

  FA_DEVICE void run() {
    shared_.for_each_job([&](const LatentJob& job, uint32_t first, int steps) {
      load_queries(job.rows);
#pragma unroll 1
      for (uint32_t item = first; item != first + steps; ++item) {
        shared_.row_ring.await(item);
        score(shared_.stage(item));
        fence_async_proxy();  // TMA refills this stage later
        arrive_once(shared_.weight_ring.barrier(item));
      }
    });
  }

 private:
  using Row = LatentRow<kCache>;
  using Stage = typename Shared<kCache>::Stage;
  using Sums = Fragment<kRows>;
  using Keys = PackedFragment<kPanelColumns>;
  static constexpr bool kScaled = Shared<kCache>::kScaled;
  static constexpr int kGroups = Shared<kCache>::kGroups;
  static constexpr int kLatentPanels = kLatentChannels / kPanelColumns;
  static constexpr int kCodePanels = kLatentPanels + (kScaled ? 0 : 1);  // those in e4m3
  static constexpr int kPanelSteps = kPanelColumns / wgmma::kDepth;

  FA_DEVICE static void sync() { cutlass::arch::NamedBarrier::sync(kTeamWarps * kLanes, 0U); }
  FA_DEVICE static unsigned thread() { return threadIdx.x % (kTeamWarps * kLanes); }
  FA_DEVICE static unsigned first_column() { return thread() / kLanes * kWarpRows; }

  // Eight lanes take each row. Rows past the job's last repeat it.
  FA_DEVICE void load_queries(const TileRows& rows) {
    const unsigned row = thread() / 8;
    const unsigned part = thread() % 8;
    const int source = lesser<int>(row, rows.count - 1);
    const auto own = [&](const Rows& t) {
      return reinterpret_cast<const uint4*>(
                 t.row<uint16_t>(rows.batch, rows.token(source), rows.head(source))) +
             part;
    };
    uint4 x[kLatentPanels + 1];
#pragma unroll
    for (int p = 0; p < kLatentPanels; ++p) x[p] = own(a_.q)[8 * p];
    x[kLatentPanels] = a_.head_size > kLatentChannels ? *own(a_.q_rotary) : uint4{};
    const float unit = bring_into_fp16<8>(a_.q.type, [&](const auto& use) {
#pragma unroll
      for (int p = 0; p < kCodePanels; ++p) use(x[p].x), use(x[p].y), use(x[p].z), use(x[p].w);
    });

    sync();  // other warps may still read the previous job's Q
    shared_.query_units.of_row(row) = unit;
    // Of every 16 channels, widened keys have the even pairs first, and then the odd ones.
    const auto half = [&](unsigned group) -> uint2& {
      return reinterpret_cast<uint2*>(&shared_.queries.at(row, group))[part % 2];
    };
#pragma unroll
    for (int p = 0; p < kCodePanels; ++p) {
      half(8 * p + (part & 6)) = {x[p].x, x[p].z};
      half(8 * p + (part | 1)) = {x[p].y, x[p].w};
    }
    if constexpr (kScaled) {
      reinterpret_cast<uint4&>(shared_.queries.at(row, 8 * kLatentPanels + part)) =
          x[kLatentPanels];
    }
    publish_shared_accesses();
    sync();
  }

  // Two chunks of the warp's keys, as stored[chunk][keys].
  FA_DEVICE static void read(Stage& stage, int chunk, uint32_t (&stored)[2][2]) {
    const unsigned lane = thread() % kLanes;
    read_matrices<false>(stage.row(key_of(first_column() + lane % 16))[chunk + lane / 16], stored);
  }

  template <Type kType>
  FA_DEVICE void start(Sums& sums, Keys& keys, int panel, bool accumulate) const {
    const auto queries = wgmma::rows_of(shared_.queries);
    wgmma::start<kType>(sums, keys, wgmma::steps_of<kPanelSteps>(queries, panel * kPanelSteps),
                        accumulate);
  }

  // Each panel is read while the one before it is widened, and the one before that multiplied.
  FA_DEVICE void multiply_codes(Stage& stage, Sums (&sums)[kGroups]) const {
    const Widener<Type::kE4m3> widener(Type::kE4m3);
    uint32_t stored[2][2][2][2];
    Keys keys[2];
#pragma unroll
    for (int p = -1; p < kCodePanels; ++p) {
#pragma unroll
      for (int i = 0; i < 2 && p + 1 < kCodePanels; ++i) {
        read(stage, 4 * (p + 1) + 2 * i, stored[(p + 1) % 2][i]);
      }
      if (p < 0) continue;
      if (p >= 2) wgmma::finish<1>(keys[p % 2]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t pairs[2];
        widener.keys(stored[p % 2][i / 4][i / 2 % 2][i % 2], pairs);
        keys[p % 2].at(i % 2, i / 2 * 2) = pairs[0];
        keys[p % 2].at(i % 2, i / 2 * 2 + 1) = pairs[1];
      }
      constexpr int kGroupPanels = kCodePanels / kGroups;
      start<Type::kFp16>(sums[p / kGroupPanels], keys[p % 2], p, p % kGroupPanels != 0);
    }
#pragma unroll
    for (int g = 0; g < kGroups; ++g) wgmma::finish<0>(sums[g]);
  }

  // mla656 stores the rotary channels in bf16.
  template <Type kType>
  FA_DEVICE void multiply_rotary(Stage& stage, Sums& sums) const {
    Keys keys;
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      uint32_t stored[2][2];
      read(stage, Row::kFirstRotary + 2 * step, stored);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        keys.x[4 * step + i] = from_bf16_pair<kType>(stored[i / 2][i % 2]);
      }
    }
    start<kType>(sums, keys, kLatentPanels, false);
    wgmma::finish<0>(sums);
  }

  FA_DEVICE void score(Stage& stage) const {
    Sums codes[kGroups];
    multiply_codes(stage, codes);
    Sums rotary{};
    if constexpr (kScaled) {
      if (a_.q.type == Type::kBf16) {
        multiply_rotary<Type::kBf16>(stage, rotary);
      } else {
        multiply_rotary<Type::kFp16>(stage, rotary);
      }
    }
    float units[Sums::kPerRow];
#pragma unroll
    for (int i = 0; i < Sums::kPerRow; ++i) units[i] = shared_.query_units.of_row(tile_row(i));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const unsigned column = first_column() + thread() % kLanes / 4 + 8 * r;
      float scales[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) scales[g] = kScaled ? stage.scales(key_of(column))[g] : 1;
#pragma unroll
      for (int i = 0; i < Sums::kPerRow; ++i) {
        float sum = rotary.at(r, i);
#pragma unroll
        for (int g = 0; g < kGroups; ++g) sum += codes[g].at(r, i) * units[i] * scales[g];
        stage.products.at(tile_row(i), column) = sum;
      }
    }
  }

  const Attention& a_;
  Shared<kCache>& shared_;
};

}  // namespace flashattn::gpu::nvidia::sm90::narrow
