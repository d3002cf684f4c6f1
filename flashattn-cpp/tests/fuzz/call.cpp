#include "tests/fuzz/call.h"

#include <algorithm>
#include <cfloat>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <new>

namespace flashattn::fuzz {
namespace {

// A damaged call beyond these is only planned: broadcasts can make it valid, and very long.
constexpr double kMostElements = 1 << 22;
constexpr uint64_t kMostWorkspace = 1 << 28;

constexpr std::align_val_t kWorkspaceAlignment{256};

struct WorkspaceDeleter {
  void operator()(void* memory) const { ::operator delete(memory, kWorkspaceAlignment); }
};

bool is_huge(const Tensor* slot) {
  const Tensor t = *slot;
  const int rank = t == nullptr ? 0 : std::min<int>(t->rank, FLASHATTN_MAX_RANK);
  double elements = 1;
  for (int axis = 0; axis < rank; ++axis) elements *= std::max<double>(t->shape[axis], 1);
  return elements > kMostElements;
}

}  // namespace

Call::Call(uint64_t seed, flashattn_stream* stream, bool is_verbose)
    : dice(seed), tensors(dice, dice.one_in(3)), stream_(stream), is_verbose_(is_verbose) {}

void Call::damage() {
  if (is_vouched_for_ || !dice.one_in(2)) return;
  is_damaged_ = true;
  auto& descriptors = tensors.descriptors();
  const auto any_descriptor = [&] {
    return &descriptors[dice.between(0, static_cast<int64_t>(descriptors.size()) - 1)];
  };
  do {
    const int64_t kind = dice.between(0, 9);
    if (kind == 0 && !options_.empty()) {
      *dice.among(options_) ^= uint64_t{1} << dice.between(0, dice.one_in(8) ? 63 : 16);
    } else if (kind <= 2 && !numbers_.empty()) {
      damage_number(dice.among(numbers_));
    } else if (kind == 3) {
      *dice.among(slots_) = dice.one_in(2) ? nullptr : any_descriptor();
    } else if (kind == 4) {
      // The same change to each axis of some size keeps the shapes in agreement.
      const int64_t size = any_descriptor()->shape[dice.between(0, 3)];
      const int64_t other = dice.one_in(2) ? dice.extreme() : dice.between(0, 3);
      for (flashattn_tensor& t : descriptors) {
        for (int axis = 0; axis < FLASHATTN_MAX_RANK; ++axis) {
          if (t.shape[axis] != size) continue;
          t.shape[axis] = other;
          if (other > size) t.strides[axis] = 0;
        }
      }
    } else if (kind == 5) {
      const flashattn_tensor source = *any_descriptor();
      flashattn_tensor& alias = *any_descriptor();
      alias.data = source.data;
      alias.capacity = source.capacity;
    } else {
      damage_descriptor(*any_descriptor());
    }
  } while (dice.one_in(3));
}

// It may be an int64 or a double.
void Call::damage_number(unsigned char* number) {
  const int64_t integer = dice.one_in(4) ? dice.length() : dice.extreme();
  const double real = dice.pick<double>({NAN, INFINITY, -INFINITY, -0.0, 1, -1, 1 - DBL_EPSILON,
                                         FLT_MIN, FLT_MAX / 2, -FLT_MAX / 2, FLT_MAX, DBL_MAX});
  std::memcpy(number, dice.one_in(3) ? static_cast<const void*>(&real) : &integer, 8);
}

void Call::damage_descriptor(flashattn_tensor& t) {
  const int64_t axis = dice.between(0, std::clamp<int>(t.rank, 1, FLASHATTN_MAX_RANK) - 1);
  const auto near = [&](int64_t x) {
    const auto neighbour = static_cast<int64_t>(static_cast<uint64_t>(x) + dice.pick({-1, 1}));
    return dice.pick<int64_t>({0, 1, neighbour, neighbour, dice.extreme()});
  };
  const auto fewer = std::min<uint64_t>(t.capacity, dice.between(1, 9));
  switch (dice.between(0, 11)) {
    case 0:
      t.rank = static_cast<int32_t>(near(t.rank));
      break;
    case 1: {
      const Type type = any_type(dice);
      t.type_code = dice.one_in(8) ? static_cast<int16_t>(near(type.code)) : type.code;
      t.type_bits = dice.one_in(8) ? static_cast<int16_t>(near(type.bits)) : type.bits;
      break;
    }
    case 2:
      (dice.one_in(2) ? t.device_type : t.device_id) = dice.pick({-1, 1, 2, 10, INT32_MAX});
      break;
    case 3:
      t.data = nullptr;
      break;
    case 4:
      if (t.data != nullptr) t.data = static_cast<unsigned char*>(t.data) + fewer;
      t.capacity -= fewer;
      break;
    case 5:
      t.capacity -= fewer;
      break;
    case 6:
    case 7:
      t.strides[axis] = near(t.strides[axis]);
      break;
    case 8:
      t.strides[axis] = 0;
      [[fallthrough]];
    default:
      t.shape[axis] = near(t.shape[axis]);
  }
}

const void* Call::seal(const void* args, size_t size) {
  uint64_t claimed = size;
  if (is_damaged_ && dice.one_in(20)) {
    if (dice.one_in(10)) return nullptr;
    const auto words = static_cast<int64_t>(size / 8);
    claimed = dice.one_in(4) ? dice.extreme() : 8 * dice.between(0, words + 4);
  }
  // No release's struct is anywhere near this large.
  const size_t room = claimed > 8192 ? sizeof claimed : std::max<size_t>(claimed, sizeof claimed);
  unsigned char* copy = structs_.emplace_back(std::make_unique<unsigned char[]>(room)).get();
  std::memcpy(copy, args, std::min(size, room));
  std::memcpy(copy, &claimed, sizeof claimed);
  if (room > size && dice.one_in(2)) copy[room - 1] = 1;
  return copy;
}

bool Call::may_be_long() {
  return is_damaged_ && std::any_of(slots_.begin(), slots_.end(), is_huge);
}

Outcome Call::make(const Plan& plan, const Run& run) {
  describe();
  flashattn_plan planned{};
  planned.size = sizeof planned;
  if (const int32_t status = plan(&planned); status != FLASHATTN_OK) {
    require(run(nullptr, 0) == status, "a call and its plan are not refused alike");
    return judge(status);
  }
  require(planned.kernel[0] != 0, "the plan names no kernel");
  if (may_be_long() || planned.workspace_bytes > kMostWorkspace) return Outcome::kOnlyPlanned;

  uint64_t bytes = planned.workspace_bytes;
  if (is_damaged_ && dice.one_in(10)) bytes = dice.between(0, static_cast<int64_t>(bytes));
  const std::unique_ptr<void, WorkspaceDeleter> workspace(
      ::operator new(bytes, kWorkspaceAlignment));
  // Its contents must not matter.
  std::memset(workspace.get(), dice.pick({0x00, 0x7f, 0xff}), bytes);
  // On the CPU the call itself reports bad data.
  return judge(run(workspace.get(), bytes));
}

Outcome Call::copy(Tensor to, Tensor from) {
  describe();
  return may_be_long() ? Outcome::kOnlyPlanned : judge(flashattn_copy(stream_, to, from, &error_));
}

void Call::prepare_mask(flashattn_attention_args& args) {
  flashattn_plan plan{};
  plan.size = sizeof plan;
  require(flashattn_prepare_mask_plan(stream_, &args, &plan, &error_) == FLASHATTN_OK,
          "good tables were refused");
  tensors.opaque(static_cast<int64_t>(plan.prepared_mask_bytes), [&](Tensor prepared) {
    args.prepared_mask = prepared;
    judge(flashattn_prepare_mask(stream_, &args, nullptr, 0, &error_));
  });
}

Outcome Call::judge(int32_t status) {
  require(flashattn_stream_check(stream_, nullptr) == FLASHATTN_OK, "a fault is left over");
  require(is_damaged_ || tensors.inputs_are_intact(), "an input was written");
  if (status == FLASHATTN_OK) return Outcome::kRan;
  require(error_.message[0] != 0 && error_.message[sizeof error_.message - 1] == 0,
          "a failure has no message");
  if (status == FLASHATTN_INVALID_DATA) {
    require(is_damaged_ || tensors.are_spoilt(), "good data was reported");
    return Outcome::kBadData;
  }
  require(status == FLASHATTN_INVALID_ARGUMENT, "the status is none for bad input");
  require(is_damaged_, "a good call was refused");
  require(tensors.all_are_intact(), "a refused call wrote something");
  return Outcome::kRefused;
}

// Lists the members in the order of their structs.
void Call::describe() {
  if (!is_verbose_) return;
  for (const uint64_t* options : options_) std::printf("options %#" PRIx64 "\n", *options);
  for (const unsigned char* number : numbers_) {
    int64_t integer = 0;
    double real = 0;
    std::memcpy(&integer, number, 8);
    std::memcpy(&real, number, 8);
    std::printf("number %" PRId64 " or %g\n", integer, real);
  }
  for (size_t n = 0; n < slots_.size(); ++n) {
    const Tensor t = *slots_[n];
    if (t == nullptr) continue;
    std::printf("tensor %zu: %" PRIu64 " bytes at %p, type %d of %d bits, rank %d:", n, t->capacity,
                t->data, t->type_code, t->type_bits, t->rank);
    for (int axis = 0; axis < std::min<int>(t->rank, FLASHATTN_MAX_RANK); ++axis) {
      std::printf(" %" PRId64 " by %" PRId64 ",", t->shape[axis], t->strides[axis]);
    }
    std::printf("\n");
  }
  (void)std::fflush(stdout);
}

void Call::require(bool condition, const char* what) const {
  if (condition) return;
  (void)std::fprintf(stderr, "%s. The last message: %.511s\n", what, error_.message);
  std::abort();
}

}  // namespace flashattn::fuzz
