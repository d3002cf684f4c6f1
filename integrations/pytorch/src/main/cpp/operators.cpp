#include "operators.h"

#include <atomic>
#include <mutex>
#include <string>
#include <utility>

#include "attention.h"
#include "common/error.h"
#include "stack.h"
#include "tally.h"

namespace flashattn::torch {
namespace {

// A model may view the output, so it needs the layout that PyTorch's at::SDPBackend would give it.
Layout layout_of(int64_t backend) {
  constexpr int64_t kMath = 0, kEfficient = 2;
  if (backend == kMath) return Layout::kContiguous;
  return backend == kEfficient ? Layout::kByToken : Layout::kAsQ;
}

struct DispatchKey {
  const char* name;
  bool registered = false;
  std::atomic<bool> serving{false};
};

DispatchKey cpu_key{"CPU"};
DispatchKey cuda_key{"CUDA"};
std::mutex installation;

// Turns our errors into PyTorch's. The body must not call a function that throws those.
template <class Action>
void reporting(const Action& body) {
  flashattn_error error;
  if (guarded(&error, body) != FLASHATTN_OK) {
    const std::string text = std::string("flashattn: ") + error.message;
    libtorch().check(false, "scaled_dot_product_attention", "flashattn", 0, text.c_str());
  }
}

void read_qkv(Stack& stack, Inputs& inputs) {
  inputs.q = stack.tensor();
  inputs.k = stack.tensor();
  inputs.v = stack.tensor();
}

// The last arguments of forward and of backward. Returns dropout_p.
double read_options(Stack& stack, Inputs& inputs) {
  const double dropout = stack.number();
  inputs.causal = stack.flag();
  inputs.mask = stack.optional_tensor();
  inputs.scale = stack.optional<double>();
  return dropout;
}

template <DispatchKey& key>
void attend(Slot* slots, uint64_t, uint64_t) {
  Stack stack(slots);
  Inputs in;
  read_qkv(stack, in);
  in.mask = stack.optional_tensor();
  const double dropout = stack.number();
  in.causal = stack.flag();
  in.scale = stack.optional<double>();
  const bool grouped = stack.flag();
  const std::optional<Body> mask = optional_of(in.mask);
  const auto ask = [&](auto function) {
    return function(*in.q, *in.k, *in.v, mask, dropout, in.causal, in.scale, grouped);
  };

  if (!key.serving) return stack.give(adopt(ask(libtorch().own_attention)));
  const char* reason = nullptr;
  reporting([&] { reason = why_not(in, dropout, grouped); });
  if (reason != nullptr) {
    tally().pass_on(reason);
    return stack.give(adopt(ask(libtorch().own_attention)));
  }

  Ticket ticket{dropout, 0, layout_of(ask(libtorch().own_choice))};
  if (dropout > 0) reporting([&] { ticket.seed = draw_integer(Ticket::kSeeds); });
  tally().take();
  const auto [out, lse] =
      libtorch().dispatch_forward(*in.q, *in.k, *in.v, ticket.encode(), in.causal, mask, in.scale);
  adopt(lse).reset();
  stack.give(adopt(out));
}

// PyTorch has no code for these two operators on another device.
void require_cpu(const DispatchKey& key) {
  reporting([&] { FA_REQUIRE(&key == &cpu_key, "this operator takes only tensors on the CPU"); });
}

template <DispatchKey& key>
void run_forward(Slot* slots, uint64_t, uint64_t) {
  Stack stack(slots);
  Inputs in;
  read_qkv(stack, in);
  const double dropout = read_options(stack, in);

  if (const std::optional<Ticket> ticket = Ticket::decode(dropout)) {
    return reporting([&] {
      for (Tensor& result : forward(in, *ticket)) stack.give(std::move(result));
    });
  }
  require_cpu(key);
  const auto [out, lse] = libtorch().own_forward(*in.q, *in.k, *in.v, dropout, in.causal,
                                                 optional_of(in.mask), in.scale);
  for (const Body& result : {out, lse}) stack.give(adopt(result));
}

template <DispatchKey& key>
void run_backward(Slot* slots, uint64_t, uint64_t) {
  Stack stack(slots);
  Inputs in;
  const Tensor d_out = stack.tensor();
  read_qkv(stack, in);
  const Tensor out = stack.tensor();
  const Tensor lse = stack.tensor();
  const double dropout = read_options(stack, in);

  if (const std::optional<Ticket> ticket = Ticket::decode(dropout)) {
    return reporting([&] {
      for (Tensor& result : backward(in, *ticket, out, lse, d_out)) stack.give(std::move(result));
    });
  }
  require_cpu(key);
  const auto [dq, dk, dv] = libtorch().own_backward(
      *d_out, *in.q, *in.k, *in.v, *out, *lse, dropout, in.causal, optional_of(in.mask), in.scale);
  for (const Body& result : {dq, dk, dv}) stack.give(adopt(result));
}

void implement(const char* name, const std::string& key, Kernel kernel) {
  const Libtorch& torch = libtorch();
  // Only errors: PyTorch would warn that a kernel is being replaced.
  const int log_level = std::exchange(*torch.log_level, 2);
  void* library = nullptr;
  const bool failed = torch.new_library("aten", key.c_str(), "flashattn", 0, &library) ||
                      torch.implement(library, name, kernel);
  *torch.log_level = log_level;
  if (failed) fail(FLASHATTN_UNAVAILABLE, "PyTorch refuses a %s kernel for %s", key.c_str(), name);
}

template <DispatchKey& key>
void register_once() {
  if (key.registered) return;
  implement("_scaled_dot_product_flash_attention_for_cpu_backward", key.name, run_backward<key>);
  implement("_scaled_dot_product_flash_attention_for_cpu", key.name, run_forward<key>);
  // Inference mode skips the first of these keys.
  implement("scaled_dot_product_attention", std::string("Autograd") + key.name, attend<key>);
  implement("scaled_dot_product_attention", key.name, attend<key>);
  key.registered = true;
}

}  // namespace

void install(bool cuda) {
  const std::lock_guard<std::mutex> lock(installation);
  if (cpu_key.serving) {
    fail(FLASHATTN_INVALID_STATE, "flashattn is already installed in PyTorch; close that first");
  }
  libtorch();
  if (cuda) {
    current_cuda_stream();
    register_once<cuda_key>();
  }
  register_once<cpu_key>();
  tally().clear();
  cpu_key.serving = true;
  cuda_key.serving = cuda;
}

void uninstall() {
  const std::lock_guard<std::mutex> lock(installation);
  cpu_key.serving = false;
  cuda_key.serving = false;
}

}  // namespace flashattn::torch
