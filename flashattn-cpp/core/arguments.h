// Checks that the arguments of several operations share.
#pragma once

#include <array>

#include "core/tensor.h"

namespace flashattn {

// The size of an axis, which has to lie from `least` to `most`. `what` names it in the message.
int bounded(const Tensor& t, int axis, const char* what, int least, int most);

// Checks the rank of dense or ragged tokens, and returns the number of sequences that they hold.
int count_sequences(const Tensor& t, const Tensor& offsets, Device device);

// A call's batch, or at most 1 if its shapes show that no sequence has a token. A billion such
// sequences take no memory, and should take no time.
inline int sequences_to_visit(const Attention& a) {
  return a.q_tokens == 0 && a.k_tokens == 0 && !a.has_lengths() ? lesser(a.batch, 1) : a.batch;
}

// The shape of `t`, of rank 4 at most, with another size on its last axis.
std::array<int64_t, 4> shape_ending_in(const Tensor& t, int64_t last);

// Checks a vector, if it is present.
void check_vector(const Tensor& t, Device device, Type type, int64_t length, const char* why);

// Reads an int32 tensor, if it is present, that has a number for each token of `tokens`.
Matrix<const int32_t> read_token_numbers(const Tensor& t, const Tensor& tokens, Device device,
                                         const char* why);

// These return an option's value if it is within its limits.
float checked_scale(double scale);
int64_t checked_diagonal(int64_t diagonal);

// An operation's option bits. It refuses unknown ones.
class Options {
 public:
  Options(const char* operation, uint64_t bits, uint64_t known);

  bool has(uint64_t option) const { return (bits_ & option) != 0; }

 private:
  uint64_t bits_;
};

}  // namespace flashattn
