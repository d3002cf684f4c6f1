// d_bias on tensor cores: recomputes S and dP for each patch of a job (see bias_tiles.cuh), and
// sums dS in registers. If the jobs are too few to fill the GPU, each is cut into parts, whose
// tiles a second launch adds in order.
#include "gpu/kernels/backward/bias_tiles.cuh"
#include "gpu/kernels/general/scoring.cuh"
#include "gpu/nvidia/backward/key_rows.cuh"
#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/tile.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kSide = 64;  // a patch's queries, its keys, and a panel's channels
constexpr int kThreads = kSide / kWarpRows * kLanes;
using Tiles = BiasTiles<kSide, kSide>;
static_assert(kSide == Survey::kCell);

union Shared {
  struct {
    Tile<kSide, kSide> q, k, d_out, v;
  } panels;
  float sums[kSide][kSide + 4];  // by query; padded against bank conflicts
};

// A warp has 16 keys of each patch.
template <Type kType>
class PatchSummer {
 public:
  FA_DEVICE PatchSummer(const BackwardWork& work, Shared& shared)
      : work_(work), a_(work.call.a), shared_(shared) {}

  // A part takes an equal share of the job's rows of patches.
  FA_DEVICE void add(const BiasJob& job, int part, int parts) {
    const int rows = ceil_div(job.queries.size(), kSide);
    const int64_t count = int64_t{job.batch.size()} * job.heads.size() * rows;
#pragma unroll 1
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; ++i) {
      const int64_t head_in_job = i / rows;
      owner_.batch = job.batch.begin + static_cast<int>(head_in_job / job.heads.size());
      owner_.sequence = work_.tiling.sequence(a_, owner_.batch);
      owner_.first_block = work_.tiling.blocks.first(owner_.batch);
      head_ = job.heads.begin + static_cast<int>(head_in_job % job.heads.size());
      const int query = job.queries.begin + static_cast<int>(i % rows) * kSide;
      if (query < owner_.sequence.q_len) {
        add_row(query, job.keys);
      } else {
        i = (head_in_job + 1) * rows - 1;
      }
    }
  }

  // Leaves the sums in shared memory.
  FA_DEVICE void publish() {
#pragma unroll
    for (int i = 0; i < sums_.kPerRow; ++i) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        shared_.sums[i / 2 * 8 + lane_index() % 4 * 2 + i % 2][first_row() + fragment_row(r)] =
            sums_.at(r, i);
      }
    }
  }

 private:
  FA_DEVICE static int first_row() { return warp_index() * kWarpRows; }

  FA_DEVICE void add_row(int query, Range own_keys) {
    const Range queries{query, lesser(query + kSide, owner_.sequence.q_len)};
    const Range keys = overlap(own_keys, owner_.sequence.keys_of_any(queries));
    if (keys.size() == 0) return;
#pragma unroll 1
    for (int key = keys.begin / kSide * kSide; key < keys.end; key += kSide) {
      const auto hides = [&](const Rows& cells) {
        return cells.data != nullptr && (Survey::cell(cells, owner_.batch, head_, query, key) &
                                         (Survey::kHigh | Survey::kLow)) == 0;
      };
      if (hides(a_.survey.mask_cells) || hides(a_.survey.bias_cells)) continue;
      const Range patch_keys{key, lesser(key + kSide, keys.end)};
      if (!general::keeps_none(a_, owner_.batch, head_, queries, patch_keys))
        add_patch(queries, key);
    }
  }

  FA_DEVICE void add_patch(Range queries, int key) {
    Fragment<kSide> scores[1] = {};
    Fragment<kSide> gradients[1] = {};
    const auto& [q, k, d_out, v] = shared_.panels;
#pragma unroll 1
    for (int channel = 0; channel < greater(a_.head_size, a_.value_size); channel += kSide) {
      load_panels(queries, key, channel);
      await_tiles();
      multiply<kType, kSide>(scores, left<Over::kColumns>(k, lane_index(), first_row()),
                             right<Over::kColumns>(q, lane_index()));
      multiply<kType, kSide>(gradients, left<Over::kColumns>(v, lane_index(), first_row()),
                             right<Over::kColumns>(d_out, lane_index()));
      __syncthreads();
    }
    const KeyRows<kType, true> rows(work_, owner_, key + first_row());
    // A unit may have as few as 16 queries.
#pragma unroll
    for (int column = 0; column < kSide; column += 16) {
      if (column >= queries.size()) break;
      Fragment<16> x = scores[0].template columns<16>(column);
      Fragment<16> dx = gradients[0].template columns<16>(column);
      rows.template finish_piece</*kOfBias=*/true>(x, dx, columns_at(queries.begin + column));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_.x[column / 2 + i] += dx.x[i];
    }
  }

  FA_DEVICE QueryColumns columns_at(int query) const {
    const Divisor& size = work_.tiling.blocks.size;
    const float* lse =
        work_.terms_of(work_.unit(owner_.first_block + query / size, head_)) + query % size;
    return QueryColumns::of(head_, query, lse, lse + size, !a_.survey);
  }

  FA_DEVICE void load_panels(Range queries, int key, int channel) const {
    const Sequence& s = owner_.sequence;
    const int key_head = head_ / a_.group();
    const auto seen = SeenKeys::of<true>(a_, owner_.batch, key_head, key);
    const auto load_queries = [&](auto& tile, const Rows& t, int channels) {
      loader_of<kThreads>(tile, thread_index(), channels - channel)
          .load(row_of(t, owner_.batch, s.q_start + queries.begin, head_) + channel, t.token_stride,
                queries.size());
    };
    const auto load_keys = [&](auto& tile, const Rows& t, int channels) {
      seen.load(loader_of<kThreads>(tile, thread_index(), channels - channel),
                row_of(t, owner_.batch, s.k_start + key, key_head) + channel, t.token_stride,
                s.k_len - key);
    };
    load_queries(shared_.panels.q, a_.q, a_.head_size);
    load_keys(shared_.panels.k, a_.k, a_.head_size);
    load_queries(shared_.panels.d_out, work_.call.d_out, a_.value_size);
    load_keys(shared_.panels.v, a_.v, a_.value_size);
  }

  const BackwardWork& work_;
  const Attention& a_;
  Shared& shared_;
  KeyJob owner_{};  // of the patch
  int head_;
  Fragment<kSide> sums_{};
};

template <Type kType>
__global__ void __launch_bounds__(kThreads, 3)
    bias_gradient_kernel(const __grid_constant__ BackwardWork work, const Tiles tiles, int parts) {
  Shared& shared = *dynamic_shared<Shared>();
  await_predecessor();
  for (int64_t number = blockIdx.x; number < tiles.jobs() * parts; number += gridDim.x) {
    const BiasJob job = tiles.job(number / parts);
    PatchSummer<kType> summer(work, shared);
    summer.add(job, static_cast<int>(number % parts), parts);
    summer.publish();
    __syncthreads();
    if (parts == 1) tiles.store(work.call.d_bias.rows, job, shared.sums);
    for (int i = static_cast<int>(threadIdx.x); parts > 1 && i < kBiasTileValues; i += kThreads)
      work.bias_parts[number * kBiasTileValues + i] = shared.sums[i / kSide][i % kSide];
    __syncthreads();
  }
}

constexpr int kAddingThreads = kBiasTileValues / 4;

// A block for each job.
__global__ void __launch_bounds__(kAddingThreads)
    add_parts_kernel(const __grid_constant__ BackwardWork work, const Tiles tiles, int parts) {
  alignas(16) __shared__ float sums[kSide][kSide];
  await_predecessor();
  const auto* own = reinterpret_cast<const float4*>(work.bias_parts) +
                    int64_t{blockIdx.x} * parts * kAddingThreads + threadIdx.x;
  float4 sum{};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
    const float4 x = own[part * kAddingThreads];
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  reinterpret_cast<float4*>(sums)[threadIdx.x] = sum;
  __syncthreads();
  tiles.store(work.call.d_bias.rows, tiles.job(blockIdx.x), sums);
}

}  // namespace

void sum_bias_gradient(const Queue& queue, const BackwardWork& work) {
  static_assert(kBiasTileValues == kSide * kSide);
  const Tiles tiles(work.call);
  if (tiles.jobs() == 0) return;
  const int parts =
      static_cast<int>(greater<int64_t>(bias_part_tiles(work.call) / tiles.jobs(), 1));
  const Grid grid{static_cast<int>(lesser<int64_t>(tiles.jobs() * parts, kMostGridBlocks)),
                  kThreads, sizeof(Shared)};
  if (work.call.a.q.type == Type::kFp16) {
    launch<bias_gradient_kernel<Type::kFp16>>(queue, grid, work, tiles, parts);
  } else {
    launch<bias_gradient_kernel<Type::kBf16>>(queue, grid, work, tiles, parts);
  }
  if (parts > 1) {
    launch<add_parts_kernel>(queue, {static_cast<int>(tiles.jobs()), kAddingThreads}, work, tiles,
                             parts);
  }
}

}  // namespace flashattn::gpu::nvidia
