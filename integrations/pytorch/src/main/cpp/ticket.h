// What a call that we took passes in place of dropout_p. Autograd keeps that number for backward,
// on the host and bit for bit. A ticket lies below -10^150, where no model's dropout_p does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace flashattn::torch {

// How the output lies in memory.
enum class Layout { kAsQ, kContiguous, kByToken };

struct Ticket {
  // These make 52 bits, which a double holds exactly.
  static constexpr int64_t kSteps = int64_t{1} << 16;  // flashattn honours dropout to one of these
  static constexpr int64_t kSeeds = int64_t{1} << 34;
  static constexpr int64_t kLayouts = 4;
  static constexpr double kUnit = -0x1p500;

  double dropout;
  int64_t seed;
  Layout layout;

  double encode() const {
    const int64_t steps = std::min<int64_t>(std::llround(dropout * kSteps), kSteps - 1);
    const int64_t bits = (seed * kSteps + steps) * kLayouts + static_cast<int64_t>(layout);
    return kUnit * static_cast<double>(bits + 1);
  }

  static std::optional<Ticket> decode(double number) {
    const double units = number / kUnit;
    if (!(units >= 1 && units <= kSeeds * kSteps * kLayouts)) return std::nullopt;
    const int64_t bits = static_cast<int64_t>(units) - 1;
    return Ticket{static_cast<double>(bits / kLayouts % kSteps) / kSteps, bits / kLayouts / kSteps,
                  static_cast<Layout>(bits % kLayouts)};
  }
};

}  // namespace flashattn::torch
