// The router: turns a call into the steps that `plan` reports and `run` launches.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "gpu/dispatch/carver.h"
#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu {

// In order of preference.
template <class Call>
using Kernels = std::vector<Kernel<Call>>;

template <class Call>
class Route {
 public:
  // While a call is only planned, its workspace is null.
  Route(const Queue& queue, Workspace workspace) : queue_(queue), workspace_(workspace) {}
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;

  // Adds the steps of the first kernels that take the call, or else refuses it. Both arguments
  // have to outlive the route.
  void add(const Kernels<Call>& kernels, const Call& call) {
    if (try_add(kernels, call, 0, true)) return;
    for (const Kernel<Call>& kernel : kernels) {
      const bool is_last_resort = kernel.is_general || &kernel == &kernels.back();
      if (is_last_resort && is_wanted(kernel, call))
        require_accepted(features_of(call), kernel.accepts);
    }
    fail(FLASHATTN_INVALID_ARGUMENT, "no kernel of this back end takes the call");
  }

  // Likewise, but only with tuned kernels. Returns whether they take the call.
  bool add_tuned(const Kernels<Call>& kernels, const Call& call) {
    return try_add(kernels, call, 0, false);
  }

  void describe(flashattn_plan& plan) const {
    for (int i = 0; i < count_; ++i) {
      const Kernel<Call>& kernel = *steps_[i].kernel;
      add_kernel(plan, kernel.id, steps_[i].workspace_end);
      flashattn::describe(plan, "%s", kernel.name);
      if (kernel.describe != nullptr) kernel.describe(task(steps_[i]), plan);
      if (kernel.is_general) explain(plan);
    }
  }

  bool is_general() const { return count_ > 0 && steps_[count_ - 1].kernel->is_general; }

  uint64_t workspace_bytes() const {
    uint64_t bytes = 0;
    for (int i = 0; i < count_; ++i) bytes = greater(bytes, steps_[i].workspace_end);
    return bytes;
  }

  // Launches nothing if the workspace is too small for any step.
  void run() const {
    require_workspace(workspace_, workspace_bytes());
    for (int i = 0; i < count_; ++i) {
      steps_[i].kernel->run(task(steps_[i]), workspace_at(steps_[i].workspace_begin));
      for (int j = i; j >= 0; --j) {
        const Step& step = steps_[j];
        if (step.kernel->deliver != nullptr && j + step.followers == i)
          step.kernel->deliver(task(step), workspace_at(step.workspace_begin));
      }
    }
  }

 private:
  // Steps run one after another. They share the workspace, but for what an earlier one prepared.
  struct Step {
    const Kernel<Call>* kernel;
    const Call* call;
    Features features;
    Range queries;
    uint64_t workspace_begin;
    uint64_t workspace_end;
    int followers = 0;  // the steps of the call that it has prepared
  };

  struct Refusal {
    const Kernel<Call>* kernel = nullptr;
    Features features;  // that it does not accept
    Obstacle obstacle{};

    explicit operator bool() const { return features || obstacle; }
  };

  static bool is_wanted(const Kernel<Call>& kernel, const Call& call) {
    return kernel.wants == nullptr || kernel.wants(call);
  }

  static Refusal refusal_by(const Kernel<Call>& kernel, const Call& call, Features features) {
    Refusal refusal{&kernel, features - kernel.accepts};
    if (!refusal && kernel.why_not != nullptr) refusal.obstacle = kernel.why_not(call);
    return refusal;
  }

  // Returns whether every sequence has found a kernel. If not, it adds nothing.
  bool try_add(const Kernels<Call>& kernels, const Call& call, uint64_t workspace_begin,
               bool may_be_general) {
    const Features features = features_of(call);
    const int first = count_;
    for (const Kernel<Call>& kernel : kernels) {
      if (kernel.is_general && !may_be_general) continue;
      if (!is_wanted(kernel, call)) continue;
      if (const Refusal refusal = refusal_by(kernel, call, features)) {
        if (may_be_general) note(refusal);
        continue;
      }
      if (kernel.pays != nullptr && !kernel.pays(queue_, call)) continue;
      if (kernel.prepared_call != nullptr) {
        if (try_prepared(kernels, kernel, call, features, first, workspace_begin)) return true;
        continue;
      }
      if (!kernel.skips_short_sequences) count_ = first;
      const int least = count_ == first ? 1 : steps_[count_ - 1].queries.end;
      const int most = kernel.most_queries != nullptr ? kernel.most_queries(call) : kMaxTokens;
      push(kernel, call, features, {least, most + 1}, workspace_begin);
      if (most == kMaxTokens) return true;
    }
    count_ = first;
    return false;
  }

  // Preparing data pays only if tuned kernels take the call that is left. Their steps then replace
  // those from `first` on.
  bool try_prepared(const Kernels<Call>& kernels, const Kernel<Call>& preparer, const Call& call,
                    Features features, int first, uint64_t workspace_begin) {
    const int own = count_;
    push(preparer, call, features, {1, kMaxTokens + 1}, workspace_begin);
    const Call& left =
        prepared_calls_[own].emplace(preparer.prepared_call(call, workspace_at(workspace_begin)));
    if (!try_add(kernels, left, round_up(steps_[own].workspace_end, Carver::kAlignment), false)) {
      count_ = own;
      return false;
    }
    steps_[own].followers = count_ - own - 1;
    std::rotate(steps_ + first, steps_ + own, steps_ + count_);
    count_ -= own - first;
    return true;
  }

  void push(const Kernel<Call>& kernel, const Call& call, Features features, Range queries,
            uint64_t workspace_begin) {
    if (count_ == FLASHATTN_MAX_KERNELS) fail(FLASHATTN_FAILURE, "the call needs too many kernels");
    Step& step =
        steps_[count_++] = {&kernel, &call, features, queries, workspace_begin, workspace_begin};
    if (kernel.workspace_bytes != nullptr) step.workspace_end += kernel.workspace_bytes(task(step));
  }

  // The reason for the general kernel is that of the first one that could have taken the whole
  // call. One that is made for such calls goes before one that is made for all.
  void note(const Refusal& refusal) {
    const Kernel<Call>& kernel = *refusal.kernel;
    if (kernel.most_queries != nullptr || kernel.prepared_call != nullptr) return;
    if (kernel.pays != nullptr) return;
    if (reason_.kernel == nullptr || (kernel.wants != nullptr && reason_.kernel->wants == nullptr))
      reason_ = refusal;
  }

  void explain(flashattn_plan& plan) const {
    if (reason_.features) {
      (void)std::snprintf(plan.fallback_reason, sizeof plan.fallback_reason,
                          "%s, which the %s kernel does not take",
                          clause_of(reason_.features.first()), reason_.kernel->name);
    } else {
      gpu::explain(reason_ ? reason_.obstacle
                           : Obstacle{"this GPU", "has no tuned kernel for the operation"},
                   plan);
    }
  }

  Task<Call> task(const Step& step) const {
    return {queue_, *step.call, step.features, step.queries};
  }

  void* workspace_at(uint64_t offset) const { return Carver(workspace_.data).at(offset); }

  const Queue& queue_;
  const Workspace workspace_;
  Step steps_[FLASHATTN_MAX_KERNELS];
  int count_ = 0;
  std::optional<Call> prepared_calls_[FLASHATTN_MAX_KERNELS];
  Refusal reason_;
};

}  // namespace flashattn::gpu
