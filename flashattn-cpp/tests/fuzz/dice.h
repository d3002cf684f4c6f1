// The fuzzer's choices, which a seed fixes on every platform.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace flashattn::fuzz {

class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t bits() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  // Both ends are included.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(bits() % static_cast<uint64_t>(most - least + 1));
  }

  bool one_in(int n) { return between(1, n) == 1; }

  double real(double least, double most) {
    return least + (most - least) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return among(choices);
  }

  template <class Choices>
  typename Choices::value_type among(const Choices& choices) {
    return *std::next(choices.begin(), between(0, static_cast<int64_t>(choices.size()) - 1));
  }

  // A number of tokens: mostly a few, and now and then several tiles' worth.
  int64_t length() { return between(0, pick({2, 5, 20, 20, 70, 140, 400})); }

  // A number at or next to some limit.
  int64_t extreme() {
    const auto edge = pick<uint64_t>({0, 0, 16, 64, 576, 65536, 1'000'000'000, uint64_t{1} << 31,
                                      uint64_t{1} << 32, uint64_t{1} << 40, uint64_t{1} << 63,
                                      uint64_t{1} << between(0, 62)});
    const uint64_t near = edge + between(-1, 1);
    return static_cast<int64_t>(one_in(4) ? -near : near);
  }

 private:
  uint64_t state_;
};

}  // namespace flashattn::fuzz
