// One call of the C ABI: drawn valid, then perhaps damaged, made, and judged.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>

#include "tests/fuzz/tensors.h"

namespace flashattn::fuzz {

enum class Outcome { kRan, kBadData, kRefused, kOnlyPlanned, kCount };

class Call {
 public:
  Call(uint64_t seed, flashattn_stream* stream, bool is_verbose);

  Dice dice;
  Tensors tensors;

  // Lets damage() at a struct: its options, the numbers up to `numbers_end`, and the tensors from
  // `first_tensor` on.
  template <class Args>
  void expose(Args& args, size_t numbers_end, size_t first_tensor) {
    args.size = sizeof args;
    auto* bytes = reinterpret_cast<unsigned char*>(&args);
    options_.push_back(&args.options);
    for (size_t at = offsetof(Args, options) + 8; at < numbers_end; at += 8) {
      numbers_.push_back(bytes + at);
    }
    for (size_t at = first_tensor; at < sizeof args; at += sizeof(void*)) {
      expose(*reinterpret_cast<Tensor*>(bytes + at));
    }
  }

  void expose(Tensor& tensor) { slots_.push_back(&tensor); }

  // Promises little work despite huge extents, which damage could turn into a lot.
  void vouch() { is_vouched_for_ = true; }

  // Now and then changes what is exposed, and the descriptors. No capacity is ever overstated.
  void damage();

  // A copy in a heap block of its own. If the call is damaged, it may be of another release's size.
  template <class Args>
  const Args* sealed(const Args& args) {
    return static_cast<const Args*>(seal(&args, sizeof args));
  }

  template <class Args>
  using PlanFunction = int32_t (*)(flashattn_stream*, const Args*, flashattn_plan*,
                                   flashattn_error*);
  template <class Args>
  using RunFunction = int32_t (*)(flashattn_stream*, const Args*, void*, uint64_t,
                                  flashattn_error*);

  template <class Args>
  Outcome make(PlanFunction<Args> plan, RunFunction<Args> run, const Args& args) {
    const Args* given = sealed(args);
    return make([&](flashattn_plan* into) { return plan(stream_, given, into, &error_); },
                [&](void* workspace, uint64_t bytes) {
                  return run(stream_, given, workspace, bytes, &error_);
                });
  }

  Outcome copy(Tensor to, Tensor from);

  // Gives an undamaged call that has tables its prepared mask.
  void prepare_mask(flashattn_attention_args& args);

 private:
  using Plan = std::function<int32_t(flashattn_plan*)>;
  using Run = std::function<int32_t(void*, uint64_t)>;

  Outcome make(const Plan& plan, const Run& run);
  Outcome judge(int32_t status);
  const void* seal(const void* args, size_t size);
  void damage_number(unsigned char* number);
  void damage_descriptor(flashattn_tensor& t);
  bool may_be_long();
  void describe();
  void require(bool condition, const char* what) const;

  flashattn_stream* stream_;
  bool is_verbose_;
  bool is_damaged_ = false;
  bool is_vouched_for_ = false;
  flashattn_error error_{};
  std::vector<uint64_t*> options_;
  std::vector<unsigned char*> numbers_;
  std::vector<Tensor*> slots_;
  std::vector<std::unique_ptr<unsigned char[]>> structs_;
};

}  // namespace flashattn::fuzz
