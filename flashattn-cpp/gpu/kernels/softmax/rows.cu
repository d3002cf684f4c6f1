// Softmax.apply and extend. Scores stay in shared memory until row_sum is known.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/softmax/division.h"
#include "gpu/kernels/softmax/stash.cuh"

namespace flashattn::gpu {
namespace online {
namespace {

struct RowParams {
  Division division;
  Scale scale;
  int64_t first_row;
  SoftmaxState* of_block;  // two for each block of a cooperative grid
  RowSoftmax call;
};

// What a row's weights and its old probabilities are multiplied by.
struct Outcome {
  float factor;
  float old_factor;
  float lse;

  FA_DEVICE static Outcome of(SoftmaxState scores, float old_lse, const Scale& scale) {
    if (old_lse == -kInfinity) return {scores.normaliser(), 0, scores.lse(scale)};
    const Scale unscaled;
    const float row_max = scores.row_max * scale.size;
    SoftmaxState state{old_lse, 1};
    state.merge({row_max, scores.row_sum}, unscaled);
    return {unscaled.weight(row_max - state.row_max) * state.normaliser(),
            state.weight_of(old_lse, unscaled) * state.normaliser(), state.lse(unscaled)};
  }
};

// A team's work on its slice of a row. Teams past the last row only join the barriers.
template <Type kType, bool kCooperative>
class RowWorker {
 public:
  using Number = Element<kType>;

  FA_DEVICE RowWorker(const RowParams& params, Number* buffer, int64_t row, int part)
      : call_(params.call),
        division_(params.division),
        scale_(params.scale),
        team_(division_.team),
        stash_(buffer, team_),
        exists_(row < call_.rows.count),
        row_(exists_ ? row : 0),
        part_(part),
        at_(call_.rows.offsets(row_)) {}

  FA_DEVICE void run(SoftmaxState* of_block) {
    __shared__ Mailbox<SoftmaxState> mailbox;
    const bool clustered = kHasClusters && !kCooperative && division_.scope == Scope::kCluster;
    if (clustered) mailbox.open(division_.parts);
    // Read before the barriers, since lse may overwrite it.
    const float old_lse =
        call_.old_lse == nullptr ? -kInfinity : call_.old_lse[at_.of[RowSoftmax::kOldLse]];
    const int64_t visible = call_.visible(row_);

    SoftmaxState state = sum_scores(visible);
    team_.merge(state, scale_);
    if (clustered) merge_cluster(state, part_, division_.parts, mailbox, scale_);
    if constexpr (kCooperative) merge_grid(state, part_, division_.parts, of_block, scale_);

    const Outcome outcome = Outcome::of(state, old_lse, scale_);
    if (exists_ && part_ == 0 && team_.member == 0 && call_.lse != nullptr) {
      call_.lse[at_.of[RowSoftmax::kLse]] = outcome.lse;
    }
    write_probs(visible, subtrahend(state.row_max), outcome.factor);
    if (call_.old_columns > 0) {
      rescale_old(old_lse == -kInfinity ? 0 : call_.old_columns, outcome.old_factor);
    }
  }

 private:
  // A row that is too long for its stashes goes to a cooperative grid, if there are any.
  static constexpr bool kInPieces = kCooperative || !kHasCooperativeLaunch;

  // The columns from `first` on that fit the stash and lie in the slice.
  struct Piece {
    int64_t first;
    int size;
  };

  FA_DEVICE int pieces(int64_t slice) const {
    return kInPieces ? static_cast<int>(ceil_div<int64_t>(slice, division_.stash)) : 1;
  }

  FA_DEVICE Piece piece(int64_t slice, int index) const {
    const int64_t skipped = int64_t{index} * division_.stash;
    return {part_ * slice + skipped,
            static_cast<int>(lesser<int64_t>(slice - skipped, division_.stash))};
  }

  // How many of a piece's columns lie before `end`.
  FA_DEVICE int count(Piece piece, int64_t end) const {
    return exists_ ? static_cast<int>(clamped<int64_t>(end - piece.first, 0, piece.size)) : 0;
  }

  FA_DEVICE Number* place(const Columns& t, RowSoftmax::Operand operand, int64_t column) const {
    return static_cast<Number*>(t.data) + (at_.of[operand] + column * t.stride);
  }

  // Goes backwards, to leave the first piece in the stash.
  FA_DEVICE SoftmaxState sum_scores(int64_t visible) {
    SoftmaxState state = SoftmaxState::empty();
    for (int i = pieces(division_.slice) - 1; i >= 0; --i) {
      const Piece p = piece(division_.slice, i);
      stash_.fill(place(call_.scores, RowSoftmax::kScores, p.first), call_.scores.stride,
                  count(p, visible));
      stash_.read([&](auto scores) {
        float own_max = -kInfinity;
#pragma unroll
        for (float& x : scores.x) own_max = fmaxf(own_max, x *= scale_.sign);
        state.raise(own_max, scale_);
        state.weigh(scores.x, scale_);
      });
      if (i > 0) team_.sync();
    }
    return state;
  }

  FA_DEVICE void write_probs(int64_t visible, float shift, float factor) {
    for (int i = 0, end = pieces(division_.slice); i < end; ++i) {
      const Piece p = piece(division_.slice, i);
      if (i > 0) {
        stash_.refill(place(call_.scores, RowSoftmax::kScores, p.first), call_.scores.stride,
                      count(p, visible));
      }
      stash_.write(place(call_.probs, RowSoftmax::kProbs, call_.old_columns + p.first),
                   call_.probs.stride, count(p, call_.columns),
                   [&](float x) { return scale_.weight(fmaf(x, scale_.sign, -shift)) * factor; });
    }
  }

  // The old columns from `kept` on become 0.
  FA_DEVICE void rescale_old(int64_t kept, float factor) {
    for (int i = 0, end = pieces(division_.old_slice); i < end; ++i) {
      const Piece p = piece(division_.old_slice, i);
      stash_.refill(place(call_.old_probs, RowSoftmax::kOldProbs, p.first), call_.old_probs.stride,
                    count(p, kept));
      stash_.write(place(call_.probs, RowSoftmax::kProbs, p.first), call_.probs.stride,
                   count(p, call_.old_columns), [&](float x) { return x * factor; });
    }
  }

  const RowSoftmax& call_;
  const Division& division_;
  const Scale& scale_;
  const Team team_;
  Stash<kType> stash_;
  const bool exists_;
  const int64_t row_;
  const int part_;
  const RowAxes<RowSoftmax::kOperands>::Steps at_;
};

template <Type kType, bool kCooperative>
__global__ void __launch_bounds__(kLargestTeam)
    softmax_kernel(const __grid_constant__ RowParams params) {
  prefetch_parameters(params);
  const Division& division = params.division;
  const int block = static_cast<int>(blockIdx.x);
  const int part = block % division.parts;
  const int team = static_cast<int>(threadIdx.x) / division.team;
  auto* buffer = dynamic_shared<Element<kType>>() + team * division.stash;
  const int first = block / division.parts * division.teams + team;
  await_predecessor();
  if constexpr (kCooperative) {
    // All blocks make the same number of rounds.
    unsigned side = 0;
    for (int64_t done = 0; done < params.call.rows.count; done += division.groups, side ^= 1) {
      RowWorker<kType, true>(params, buffer, done + first, part)
          .run(params.of_block + (side * gridDim.x + block - part));
      __syncthreads();
    }
  } else {
    RowWorker<kType, false>(params, buffer, params.first_row + first, part).run(nullptr);
  }
}

uint64_t workspace_bytes(const Division& division) {
  return division.scope == Scope::kGrid
             ? 2 * sizeof(SoftmaxState) * division.groups * division.parts
             : 0;
}

}  // namespace
}  // namespace online

void plan_softmax(const Queue& queue, const RowSoftmax& call, flashattn_plan& plan) {
  using namespace online;
  const Division division = divide_rows(queue, call);
  constexpr const char* kHolders[] = {"block", "cluster", "grid"};
  add_kernel(plan, {FLASHATTN_KERNEL_SOFTMAX}, workspace_bytes(division));
  describe(plan, "GPU softmax, %s, %dx%d threads of a %s to a row%s", name_of(call.type),
           int{division.parts}, int{division.team}, kHolders[static_cast<int>(division.scope)],
           division.slice > division.stash ? ", partly read twice" : "");
}

void run_softmax(const Queue& queue, const RowSoftmax& call, Workspace workspace) {
  using namespace online;
  const OnDevice device(queue);
  const Division division = divide_rows(queue, call);
  require_workspace(workspace, workspace_bytes(division));
  if (call.columns + call.old_columns == 0 && call.lse == nullptr) return;
  in_grids(division.groups, [&](int64_t first, int groups) {
    const RowParams params{division, Scale::of(call.scale), first * division.teams,
                           static_cast<SoftmaxState*>(workspace.data), call};
    const Grid grid{groups * division.parts,
                    division.teams * division.team,
                    division.teams * division.stash * bytes_of(call.type),
                    stash_limit(queue),
                    division.scope == Scope::kCluster ? int{division.parts} : 1,
                    division.scope == Scope::kGrid};
    with_type(call.type, [&](auto type) {
      constexpr Type kType = decltype(type)::value;
      if constexpr (kHasCooperativeLaunch) {
        if (grid.cooperative) return launch<softmax_kernel<kType, true>>(queue, grid, params);
      }
      launch<softmax_kernel<kType, false>>(queue, grid, params);
    });
  });
}

}  // namespace flashattn::gpu
