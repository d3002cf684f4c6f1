// What a call that we took passes in place of dropout_p. Autograd keeps that number for backward,
// on the host and bit for bit. A ticket lies below -10^150, where no model's dropout_p does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace flashattn::torch {

struct Ticket {
  // With the flag, these make 52 bits, which a double holds exactly.
  static constexpr int64_t kSteps = int64_t{1} << 16;  // flashattn honours dropout to one of these
  static constexpr int64_t kSeeds = int64_t{1} << 35;
  static constexpr double kUnit = -0x1p500;

  double dropout;
  int64_t seed;
  bool contiguous;  // Otherwise the output is laid out as q is.

  double encode() const {
    const int64_t steps = std::min<int64_t>(std::llround(dropout * kSteps), kSteps - 1);
    return kUnit * static_cast<double>((seed * kSteps + steps) * 2 + contiguous + 1);
  }

  static std::optional<Ticket> decode(double number) {
    const double units = number / kUnit;
    if (!(units >= 1 && units <= 2.0 * kSeeds * kSteps)) return std::nullopt;
    const auto bits = static_cast<int64_t>(units) - 1;
    return Ticket{static_cast<double>(bits / 2 % kSteps) / kSteps, bits / 2 / kSteps,
                  bits % 2 == 1};
  }
};

}  // namespace flashattn::torch
