#include <cmath>

#include "common/append.h"
#include "common/indices.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

int32_t any_entry(Random& random, int limit) {
  if (random.one_in(10)) return random.one_in(2) ? INT32_MIN : INT32_MAX;
  return random.one_in(2) ? limit + random.between(-2, 1) : random.between(-3, 2 * limit);
}

// Checks that an entry is skipped, found or bad as `limit` says, and that only the last raises.
ListedKey look_up(Attention a, int b, Range keys, int entry, int limit) {
  Faults faults{};
  a.faults = &faults;
  const ListedKey key = find_listed(a, b, keys.begin, keys.size(), entry);
  REQUIRE((key.state == ListedKey::kSkipped) == (entry < 0));
  REQUIRE((key.state == ListedKey::kBad) == (entry >= limit));
  REQUIRE(faults.sequence[static_cast<int>(Fault::kIndices)] == (entry >= limit ? b + 1 : 0));
  return key;
}

FA_PROPERTY("entries count from the first key", 2000) {
  const int b = random.between(0, 5);
  const int k_start = random.between(0, kMaxTokens / 2);
  const int k_len = random.between(0, 100);
  const int entry = any_entry(random, k_len);
  const ListedKey key = look_up({}, b, {k_start, k_start + k_len}, entry, k_len);
  if (key.state != ListedKey::kFound) return;
  REQUIRE((key.slot.page == b && key.slot.token == k_start + entry));
}

FA_PROPERTY("paged entries are slots", 2000) {
  const int32_t missing_page = -1;
  const int size = random.between(1, 300);
  Attention a{};
  a.pages = {{&missing_page, 0, 0}, size, random.between(0, 1000)};
  const int entry = any_entry(random, size * a.pages.count);
  const ListedKey key = look_up(a, random.between(0, 5), {0, 1}, entry, size * a.pages.count);
  if (key.state != ListedKey::kFound) return;
  REQUIRE(key.slot.page * size + key.slot.token == entry);
  REQUIRE((0 <= key.slot.token && key.slot.token < size));
}

struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static float max(float x) { return x; }
};

FA_PROPERTY("mla656 keeps each channel within its rounding", 300) {
  std::vector<float> token(Mla656::kChannels);
  for (int first = 0; first < Mla656::kChannels; first += Mla656::kGroup) {
    const float unit = random.one_in(5) ? 0 : std::ldexp(1.0F, random.between(-40, 20));
    for (int c = first; c < lesser(first + Mla656::kGroup, Mla656::kChannels); ++c) {
      token[c] = unit * static_cast<float>(random.of_any_size(20) * (random.one_in(2) ? 1 : -1));
    }
  }

  constexpr uint8_t kUntouched = 0xA5;
  const int offset = random.between(0, 3);
  const int stride = random.between(1, 3);
  std::vector<uint8_t> bytes(offset + (Mla656::kBytes + 1) * stride, kUntouched);
  write_mla656({bytes.data() + offset, stride}, [&](int c) { return token[c]; }, Alone{});
  for (int i = 0; i < static_cast<int>(bytes.size()); ++i) {
    const int at = i - offset;
    const bool is_its_own = at >= 0 && at % stride == 0 && at / stride < Mla656::kBytes;
    REQUIRE((is_its_own || bytes[i] == kUntouched));
  }

  const Rows cache{bytes.data() + offset, Type::kMla656, 0, 0, 0, stride};
  const auto stored = [&](int c) { return load_cached(cache, {}, {0, 0}, 0, c); };
  for (int first = 0; first < kLatentChannels; first += Mla656::kGroup) {
    float largest = 0;
    for (int c = first; c < first + Mla656::kGroup; ++c) {
      largest = greater(largest, std::abs(token[c]));
    }
    // Half a step of e4m3, whose subnormals are 2^-9 apart.
    const float least_error = largest / highest_of(Type::kE4m3) * 0x1p-10F;
    for (int c = first; c < first + Mla656::kGroup; ++c) {
      const float error = greater(std::abs(token[c]) * 0x1p-4F, least_error);
      REQUIRE(std::abs(stored(c) - token[c]) <= 1.001F * error);
    }
  }
  for (int c = kLatentChannels; c < Mla656::kChannels; ++c) {
    REQUIRE(stored(c) == from_bf16(to_bf16(token[c])));
  }
}

}  // namespace
}  // namespace flashattn::test
