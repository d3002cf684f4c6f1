#include "attention.h"

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "parking.h"
#include "stream.h"

namespace flashattn::torch {
namespace {

constexpr int kRank = 4;
constexpr int64_t kByTokenNesting[kRank] = {4, 2, 3, 1};  // [B, H, S, D] over [B, S, H, D]
constexpr int64_t kWidestUsualHead = 256;
constexpr uint64_t kWorkspaceAlignment = 256;
// In q * k. Fewer take less time than PyTorch's threads need to wake again.
constexpr double kProductsToPark = 1e6;

// Puts axes of 1 in front, as broadcasting does.
flashattn_tensor widened(flashattn_tensor view) {
  const int missing = kRank - view.rank;
  std::copy_backward(view.shape, view.shape + view.rank, view.shape + kRank);
  std::copy_backward(view.strides, view.strides + view.rank, view.strides + kRank);
  std::fill_n(view.shape, missing, 1);
  std::fill_n(view.strides, missing, 0);
  view.rank = kRank;
  return view;
}

flashattn_tensor view_of(const Tensor& tensor) {
  const std::optional<flashattn_tensor> view = describe(tensor);
  FA_REQUIRE(view && view->rank <= kRank, "a tensor is not plain memory of up to four axes");
  return *view;
}

// From PyTorch's [B, H, S, D] to our [B, S, H, D].
flashattn_tensor by_token(const Tensor& tensor) {
  flashattn_tensor view = widened(view_of(tensor));
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

// The C ABI's arguments, with the views that they point to.
class Call {
 public:
  Call(const Inputs& inputs, const Ticket& ticket)
      : q_(by_token(inputs.q)), k_(by_token(inputs.k)), v_(by_token(inputs.v)), stream_(q_) {
    args_.size = sizeof args_;
    args_.q = &q_;
    args_.k = &k_;
    args_.v = &v_;
    if (inputs.mask) {
      mask_ = widened(view_of(inputs.mask));
      (mask_.type_code == FLASHATTN_TYPE_BOOL ? args_.mask : args_.bias) = &mask_;
    }
    if (inputs.causal) args_.options |= FLASHATTN_CAUSAL | FLASHATTN_DIAGONAL;  // which is 0
    if (inputs.scale) {
      args_.options |= FLASHATTN_SCALE;
      args_.scale = *inputs.scale;
    }
    if (ticket.dropout > 0) {
      args_.options |= FLASHATTN_DROPOUT;
      args_.dropout = ticket.dropout;
      args_.seed = ticket.seed;
    }
  }

  void set_results(const Tensor& out, const Tensor& lse) {
    out_ = by_token(out);
    lse_ = view_of(lse);
    args_.out = &out_;
    args_.lse = &lse_;
  }

  const flashattn_attention_args& args() const { return args_; }
  flashattn_stream* stream() const { return stream_.get(); }

  // PyTorch reuses the workspace only for later work on the same stream, so nothing has to wait.
  template <class Args, class Plan, class Run>
  void run(const Args& args, Plan plan_of, Run launch) const {
    flashattn_plan plan{};
    plan.size = sizeof plan;
    Error error{};
    error.status = plan_of(stream(), &args, &plan, &error.cause);
    if (error.status != FLASHATTN_OK) throw Error(error);

    const auto bytes = static_cast<int64_t>(plan.workspace_bytes + kWorkspaceAlignment);
    const Tensor workspace = allocate_like(
        {nullptr, 0, q_.device_type, q_.device_id, FLASHATTN_TYPE_UINT, 8, 1, {bytes}, {}});
    char* start = static_cast<char*>(view_of(workspace).data);
    start += -reinterpret_cast<uintptr_t>(start) % kWorkspaceAlignment;
    const auto work = [&] {
      error.status = launch(stream(), &args, start, plan.workspace_bytes, &error.cause);
    };
    pays_to_park() ? with_threads_parked(work) : work();
    if (error.status != FLASHATTN_OK) throw Error(error);
  }

 private:
  bool pays_to_park() const {
    const double rows = static_cast<double>(q_.shape[0]) * q_.shape[1] * q_.shape[2];
    return q_.device_type == FLASHATTN_DEVICE_CPU &&
           rows * k_.shape[1] * q_.shape[3] >= kProductsToPark;
  }

  flashattn_tensor q_, k_, v_, mask_{}, out_{}, lse_{};
  flashattn_attention_args args_{};
  Stream stream_;
};

// Where flashattn accepts more than PyTorch, or reads the same arguments differently.
const char* why_not_tensors(const Inputs& inputs, bool grouped) {
  const auto q = describe(inputs.q), k = describe(inputs.k), v = describe(inputs.v);
  const auto mask = inputs.mask ? describe(inputs.mask) : q;
  if (!q || !k || !v || !mask) {
    return "a tensor is empty, not plain memory, or of another type than fp32, fp16, bf16 and bool";
  }
  if (q->rank < 2 || q->rank > kRank || k->rank != q->rank || v->rank != q->rank ||
      mask->rank < 2 || mask->rank > q->rank) {
    return "q, k and v do not all have 2, 3 or 4 axes, or the mask has more, or fewer than 2";
  }
  for (const flashattn_tensor& other : {*k, *v}) {
    if (other.type_code != q->type_code || other.type_bits != q->type_bits) {
      return "q, k and v differ in type";
    }
  }
  const flashattn_tensor queries = widened(*q), keys = widened(*k);
  if (grouped ? q->rank < 3 : queries.shape[1] != keys.shape[1]) {
    return "the heads of q and k do not suit enable_gqa";
  }
  if (!inputs.mask) return nullptr;

  if (inputs.causal) return "there is both a mask and is_causal";
  const flashattn_tensor scores = widened(*mask);
  if ((scores.shape[2] != 1 && scores.shape[2] != queries.shape[2]) ||
      (scores.shape[3] != 1 && scores.shape[3] != keys.shape[2])) {
    return "the mask does not have the queries' and the keys' lengths";
  }
  if (libtorch().grad_mode() && libtorch().requires_grad(inputs.mask->impl)) {
    return "the mask needs a gradient";
  }
  return nullptr;
}

// On a GPU, wide heads with a mask or dropout have a tuned kernel only for forward.
bool has_slow_backward(const Inputs& inputs, const flashattn_attention_args& args) {
  const auto trains = [](const Tensor& t) { return libtorch().requires_grad(t->impl); };
  return args.q->device_type != FLASHATTN_DEVICE_CPU &&
         std::max(args.q->shape[kRank - 1], args.v->shape[kRank - 1]) > kWidestUsualHead &&
         (inputs.mask || args.dropout > 0) && libtorch().grad_mode() &&
         (trains(inputs.q) || trains(inputs.k) || trains(inputs.v));
}

}  // namespace

const char* why_not(const Inputs& inputs, double dropout, bool grouped) {
  if (!libtorch().flash_enabled(libtorch().context())) {
    return "flash attention is turned off in PyTorch, as by sdpa_kernel";
  }
  if (!(dropout >= 0 && dropout < 1)) return "dropout_p is not from 0 to under 1";
  if (const char* reason = why_not_tensors(inputs, grouped)) return reason;

  const Call call(inputs, {dropout, 0, Layout::kAsQ});
  if (call.stream() == nullptr) return "no plug-in that is loaded serves the GPU";
  flashattn_plan plan{};
  plan.size = sizeof plan;
  if (flashattn_attention_plan(call.stream(), &call.args(), &plan, nullptr) != FLASHATTN_OK) {
    return "flashattn refuses the shapes, types or scale, such as a head size over 576, or a "
           "broadcast batch";
  }
  if (plan.fallback_reason[0] != '\0' || has_slow_backward(inputs, call.args())) {
    return "flashattn has only its slow, general kernel for it";
  }
  uint64_t graph = 0;
  if (dropout > 0 && (flashattn_stream_capture(call.stream(), &graph, nullptr) || graph != 0)) {
    return "a CUDA graph would repeat dropout's mask";
  }
  return nullptr;
}

std::array<Tensor, 2> forward(const Inputs& inputs, const Ticket& ticket) {
  Call call(inputs, ticket);
  flashattn_tensor out = view_of(inputs.q);
  out.shape[out.rank - 1] = call.args().v->shape[kRank - 1];
  if (ticket.layout == Layout::kContiguous) std::fill_n(out.strides, out.rank, 0);
  if (ticket.layout == Layout::kByToken) std::copy_n(kByTokenNesting, kRank, out.strides);
  flashattn_tensor lse = *call.args().q;
  lse.type_code = FLASHATTN_TYPE_FLOAT;
  lse.type_bits = 32;
  lse.rank = kRank - 1;
  std::fill_n(lse.strides, lse.rank, 0);

  std::array<Tensor, 2> results{allocate_like(out), allocate_like(lse)};
  call.set_results(results[0], results[1]);
  call.run(call.args(), flashattn_attention_plan, flashattn_attention);
  return results;
}

std::array<Tensor, 3> backward(const Inputs& inputs, const Ticket& ticket, const Tensor& out,
                               const Tensor& lse, const Tensor& d_out) {
  Call call(inputs, ticket);
  call.set_results(out, lse);
  std::array<Tensor, 3> gradients{allocate_like(view_of(inputs.q)),
                                  allocate_like(view_of(inputs.k)),
                                  allocate_like(view_of(inputs.v))};
  const flashattn_tensor views[] = {by_token(d_out), by_token(gradients[0]), by_token(gradients[1]),
                                    by_token(gradients[2])};
  flashattn_backward_args args{};
  args.size = sizeof args;
  args.options = libtorch().deterministic(libtorch().context()) ? FLASHATTN_DETERMINISTIC : 0;
  args.forward = &call.args();
  args.d_out = &views[0];
  args.dq = &views[1];
  args.dk = &views[2];
  args.dv = &views[3];
  call.run(args, flashattn_backward_plan, flashattn_backward);
  return gradients;
}

}  // namespace flashattn::torch
