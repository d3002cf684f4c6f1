// The kernel for latent attention. A block takes up to four slabs of rows through a job's keys, and
// each wave a quarter of the channels, of keys and values alike. docs/kernels/rocm.md explains why.
#pragma once

#include "gpu/amd/mfma/products.cuh"
#include "gpu/amd/mfma/results.cuh"
#include "gpu/amd/mfma/scores.cuh"
#include "gpu/amd/mfma/softmax.cuh"
#include "gpu/amd/mfma/widen.cuh"
#include "gpu/kernels/latent/job.cuh"

namespace flashattn::gpu::amd {

inline constexpr int kOwnChannels = kLatentChannels / kWaves;
static_assert(kOwnChannels == Mla656::kGroup && kRotaryChannels == kWaves * kSide);

template <int kSlabs>
struct LatentShared {
  KeyTile<kOwnChannels> keys[kWaves];
  Quad products[kSlabs][kWaves][kLanes];  // over each wave's channels
  // These come from the wave that keeps the slab's softmax.
  Quad weights[kSlabs][kLanes];
  float factors[kSlabs][kLanes];
  SoftmaxState states[kSlabs][kLanes];
  JobSearch search;
  LatentJob job;
};

// kType is that of q, and of the cache unless that is e4m3 or mla656.
template <Type kType, bool kQuantised, int kSlabs>
class LatentWorker {
 public:
  FA_DEVICE LatentWorker(const LatentParams& params, LatentShared<kSlabs>& shared)
      : params_(params),
        shared_(shared),
        job_(shared.job),
        wave_(warp_index()),
        by_token_(kQuantised && params.a.k.type == Type::kMla656),
        value_unit_(by_token_) {
    const Attention& a = reread(params).a;
    if (kQuantised && !by_token_) cache_scale_ = a.k_quantisation.scale({0, 0}, 0, 0);
    const TileRows& rows = job_.rows;
    visible_ = job_.sequence.keys_of(rows.token(row_of(wave_)) - job_.sequence.q_start);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int token = rows.token(row_of(slab));
      const int head = rows.head(row_of(slab));
      queries_[slab].load(a.q.row<const uint16_t>(rows.batch, token, head) + wave_ * kOwnChannels,
                          kOwnChannels);
      rotary_queries_[slab] = 0;
      if (a.head_size == kLatentChannels) continue;
      rotary_queries_[slab] = reinterpret_cast<const Operand*>(
          a.q_rotary.row<const uint16_t>(rows.batch, token, head))[rotary_quad()];
    }
  }

  // While one step is computed, the next is on its way into registers, and the pages or indices of
  // the one after that are looked up.
  FA_DEVICE void attend() {
    const int end = uniform(job_.keys.end);
    int key = uniform(job_.keys.begin);
    lookup_.start(reread(params_).a, job_, key + lane_column());
    await_loads();
    for (prefetch(key); key < end; key += kSide) {
      const Step current = take_step();
      prefetch(key + kSide);
      multiply_keys(current);
      __syncthreads();
      if (wave_ < kSlabs) weigh(key, current.found);
      __syncthreads();
      add_values(current);
    }
  }

  FA_DEVICE void store() const {
    const DecodeParams& params = reread(params_);
    const bool good = job_.good && !any_lane(met_bad_key_);
    if (wave_ < kSlabs) {
      shared_.states[wave_][lane_index()] = softmax_.state();
    }
    __syncthreads();
    const float unit = cache_scale_ * value_unit_.get() / kWeightGain<kType>;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = slab * kSide + lane_column();
      if (row >= job_.rows.count) continue;
      store_split_row(params, kType, job_.rows, row, job_.partial,
                      shared_.states[slab][lane_index()], good, thread_index() < kSide,
                      [&](const auto& use) {
                        out_[slab].for_each_quad(kOwnChannels, [&](int channel, Quad sums) {
                          use(wave_ * kOwnChannels + channel, sums * unit);
                        });
                      });
    }
  }

 private:
  static constexpr int kBits = kQuantised ? 8 : 16;
  static constexpr int kPairs = kOwnChannels / 32;

  // What stays in registers of the step whose latent keys are in LDS.
  struct Step {
    Words<4> values[kPairs];
    Operand rotary_keys;
    float scale;     // mla656's, of the wave's channels of the column's key
    uint32_t found;  // a bit for each key
  };

  // Columns past the last row repeat it, and are not stored.
  FA_DEVICE int row_of(int slab) const {
    return lesser(slab * kSide + lane_column(), job_.rows.count - 1);
  }

  // Which four of the rotary channels the lane has.
  FA_DEVICE int rotary_quad() const { return 4 * wave_ + lane_group(); }

  // Starts to load the step that has been looked up, and looks up the one after it.
  FA_DEVICE void prefetch(int key) {
    const Attention& a = reread(params_).a;
    const auto row = lookup_.finish<kQuantised ? Type::kE4m3 : kType>(a, job_, key + lane_column());
    lookup_.start(a, job_, key + kSide + lane_column());
    const bool found = row.state == ListedKey::kFound;
    met_bad_key_ |= row.state == ListedKey::kBad;
    next_found_ = static_cast<uint32_t>(ballot(found));
    const auto* origin = static_cast<const uint8_t*>(a.k.data);
    const auto* bytes = reinterpret_cast<const uint8_t*>(row.chunks);
    const auto offsets = of_own_keys(bytes - origin);
    const uint32_t own = next_found_ >> 4 * lane_group();
    next_latent_.load(
        kOwnChannels, [&](int e) { return (own >> e & 1) != 0; },
        [&](int e) { return origin + offsets[e] + wave_ * kOwnChannels * kBits / 8; });
    next_rotary_ = 0;
    next_scale_ = 0;
    if (found && a.head_size > kLatentChannels) {
      // Four e4m3 numbers are half of what is loaded.
      const uint8_t* rotary = bytes + (by_token_ ? Mla656::kRotaryAt : kLatentChannels * kBits / 8);
      const int unit = kQuantised && !by_token_ ? rotary_quad() / 2 : rotary_quad();
      next_rotary_ = reinterpret_cast<const Operand*>(rotary)[unit];
      if (by_token_) next_scale_ = reinterpret_cast<const float*>(bytes + Mla656::kScalesAt)[wave_];
    }
  }

  // Moves the step that has arrived out of the load registers. The previous step's barriers
  // separate this from the wave's last read of its keys.
  FA_DEVICE Step take_step() {
    await_loads();
    Step step;
    KeyFragment<kOwnChannels> latent;
    step.rotary_keys = next_rotary_;
    step.scale = next_scale_;
    step.found = next_found_;
    if constexpr (kQuantised) {
      latent = widen(next_latent_, [](uint32_t bytes) { return widen_e4m3<kType>(bytes); });
      if (!by_token_) {
        step.rotary_keys =
            widen_e4m3<kType>(lane_group() % 2 == 0 ? next_rotary_[0] : next_rotary_[1]);
      } else if (kType != Type::kBf16) {
        step.rotary_keys = pack_quad<kType>(unpack_quad<Type::kBf16>(next_rotary_));
      }
    } else {
      latent = next_latent_;
    }
    shared_.keys[wave_].store(latent);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) step.values[pair] = latent.transposed(pair);
    sync_warp();
    return step;
  }

  FA_DEVICE void multiply_keys(const Step& step) const {
    const Quad scales = by_token_ ? of_own_keys(step.scale) : Quad(1);
    const unsigned lane = lane_index();
    Quad products[kSlabs] = {};
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const Words<4> keys = shared_.keys[wave_].operands(pair, lane);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        queries_[slab].template multiply_keys<kType>(pair, keys, products[slab]);
      }
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      products[slab] *= scales;
      shared_.products[slab][wave_][lane] =
          multiply<kType>(step.rotary_keys, rotary_queries_[slab], products[slab]);
    }
  }

  // Wave n keeps the softmax of slab n.
  FA_DEVICE void weigh(int key, uint32_t found) {
    const Attention& a = reread(params_).a;
    const auto& parts = shared_.products[wave_];
    const int lane = lane_index();
    Quad scores[1] = {(parts[0][lane] + parts[1][lane]) + (parts[2][lane] + parts[3][lane])};
    scale_and_cap(scores, a.scale * cache_scale_, a.softcap);
    if (found != UINT32_MAX || any_lane(key < visible_.begin || visible_.end < key + kSide)) {
      keep_keys(scores, visible_, key);
      const uint32_t own = found >> own_key(0);
      change_each(scores, [&](float x, int i) { return (own >> i & 1) != 0 ? x : -kInfinity; });
    }
    shared_.factors[wave_][lane] = softmax_.absorb(scores);
    shared_.weights[wave_][lane] = scores[0];
  }

  FA_DEVICE void add_values(const Step& step) {
    float scale = step.scale;
    const float factor = by_token_ ? value_unit_.absorb(scale) : 1;
    const Quad scales = by_token_ ? of_own_keys(scale) : Quad(1);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      out_[slab].rescale(shared_.factors[slab][lane_index()] * factor);
      const Operand weights = round_weights<kType>(shared_.weights[slab][lane_index()] * scales);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        out_[slab].template add<kType>(pair, step.values[pair], weights);
      }
    }
  }

  const LatentParams& params_;
  LatentShared<kSlabs>& shared_;
  const LatentJob& job_;
  const int wave_;
  const bool by_token_;    // whether the cache is mla656
  float cache_scale_ = 1;  // e4m3's

  KeyLookup lookup_;
  bool met_bad_key_ = false;
  KeyFragment<kOwnChannels, kBits> next_latent_;
  Operand next_rotary_;  // these two are those of the column's key
  float next_scale_;
  uint32_t next_found_;

  Queries<kOwnChannels> queries_[kSlabs];
  Operand rotary_queries_[kSlabs];
  Range visible_;  // these two are those of the lane's row in the wave's own slab
  Softmax softmax_;
  ValueUnit value_unit_;
  Output<kOwnChannels> out_[kSlabs];
};

// Blocks per compute unit.
template <int kSlabs>
inline constexpr int kLatentBlocks = kSlabs == 4 ? 1 : 2;

template <Type kType, bool kQuantised, int kSlabs>
__global__ void __launch_bounds__(kThreads, kLatentBlocks<kSlabs>)
    latent_kernel(const LatentParams params) {
  __shared__ Unconstructed<LatentShared<kSlabs>> memory;
  LatentShared<kSlabs>& shared = memory.get();
  if (warp_index() == 0) shared.search.start(params);
  while (true) {
    if (warp_index() == 0) shared.search.next(reread(params), shared.job);
    __syncthreads();
    if (uniform(shared.job.steps) == 0) return;
    if (uniform(shared.job.rows.count) > 0) {
      LatentWorker<kType, kQuantised, kSlabs> worker(params, shared);
      worker.attend();
      worker.store();
    }
    __syncthreads();
  }
}

}  // namespace flashattn::gpu::amd
