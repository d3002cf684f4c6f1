#include "core/arguments.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>

#include "common/error.h"

namespace flashattn {

int bounded(const Tensor& t, int axis, const char* what, int least, int most) {
  const int64_t size = t.size(axis);
  FA_REQUIRE(least <= size && size <= most,
             "%s has shape %s, so its %s is %" PRId64 "; expected %d to %d", t.name(),
             t.shape_text().c_str(), what, size, least, most);
  return static_cast<int>(size);
}

int count_sequences(const Tensor& t, const Tensor& offsets, Device device) {
  if (!offsets) {
    FA_REQUIRE(t.rank() == 4,
               "%s has shape %s; expected [batch, tokens, heads, head size], or rank 3 with %s",
               t.name(), t.shape_text().c_str(), offsets.name());
    return bounded(t, 0, "batch", 0, kMaxTokens);
  }
  t.require_rank(3, "[tokens, heads, head size], since it has offsets");
  offsets.require_on(device);
  offsets.require_type(Type::kInt32);
  offsets.require_rank(1, "[batch + 1]");
  return bounded(offsets, 0, "length", 1, kMaxTokens) - 1;
}

std::array<int64_t, 4> shape_ending_in(const Tensor& t, int64_t last) {
  std::array<int64_t, 4> shape{};
  for (int axis = 0; axis < t.rank(); ++axis)
    shape[axis] = axis + 1 < t.rank() ? t.size(axis) : last;
  return shape;
}

void check_vector(const Tensor& t, Device device, Type type, int64_t length, const char* why) {
  if (!t) return;
  t.require_on(device);
  t.require_type(type);
  t.require_shape(1, &length, why);
}

Matrix<const int32_t> read_token_numbers(const Tensor& t, const Tensor& tokens, Device device,
                                         const char* why) {
  if (!t) return {};
  t.require_on(device);
  t.require_type(Type::kInt32);
  t.require_shape(tokens.rank() - 2, tokens.shape(), why);
  return t.matrix<const int32_t>();
}

// Kernels work with scale * log2(e), which has to be finite as well.
float checked_scale(double scale) {
  FA_REQUIRE(std::abs(scale) <= FLT_MAX / 2, "scale is %g; expected a finite number within +-%g",
             scale, FLT_MAX / 2);
  return static_cast<float>(scale);
}

int64_t checked_diagonal(int64_t diagonal) {
  FA_REQUIRE(-kMaxDiagonal <= diagonal && diagonal <= kMaxDiagonal,
             "diagonal is %" PRId64 "; expected a number within +-2^40", diagonal);
  return diagonal;
}

Options::Options(const char* operation, uint64_t bits, uint64_t known) : bits_(bits) {
  FA_REQUIRE((bits & ~known) == 0,
             "options has the bits 0x%" PRIx64 ", which %s does not take in this release",
             bits & ~known, operation);
}

}  // namespace flashattn
