#include "tests/fuzz/tensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace flashattn::fuzz {
namespace {

constexpr size_t kNoiseBytes = 1 << 16;

// Numbers of magnitude 1/8 to 2 in a floating type, and any bytes in another.
std::vector<unsigned char> make_noise(Type type) {
  Dice dice(1);
  std::vector<unsigned char> noise(kNoiseBytes);
  for (size_t at = 0; at < noise.size(); at += 4) {
    auto word = static_cast<uint32_t>(dice.bits());
    if (type == kFp32) word = (word & 0x81ffffff) | 0x3e000000;
    if (type == kBf16) word = (word & 0x81ff81ff) | 0x3e003e00;
    if (type == kFp16) word = (word & 0x8fff8fff) | 0x30003000;
    std::memcpy(&noise[at], &word, sizeof word);
  }
  return noise;
}

// Mostly ordinary numbers; else zeros, or any bits, among which are NaN and the infinities.
// Returns whether it has given a floating type the last.
bool fill(Dice& dice, Type type, unsigned char* bytes, size_t count) {
  static const std::vector<unsigned char> kNoise[] = {make_noise(kUint8), make_noise(kFp32),
                                                      make_noise(kBf16), make_noise(kFp16)};
  if (dice.one_in(20)) return false;
  const int ordinary = (type == kFp32) + 2 * (type == kBf16) + 3 * (type == kFp16);
  const int kind = dice.one_in(10) ? 0 : ordinary;
  for (size_t done = 0; done < count; done += kNoiseBytes / 2) {
    std::memcpy(bytes + done, &kNoise[kind][4 * dice.between(0, kNoiseBytes / 8)],
                std::min(count - done, kNoiseBytes / 2));
  }
  return kind != ordinary;
}

int64_t span_of(const flashattn_tensor& t) {
  int64_t span = 1;
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] == 0) return 0;
    span += (t.shape[axis] - 1) * t.strides[axis];
  }
  return span;
}

int64_t offset_of(const flashattn_tensor& t, int64_t element) {
  int64_t offset = 0;
  for (int axis = t.rank - 1; axis >= 0; --axis) {
    offset += element % t.shape[axis] * t.strides[axis];
    element /= t.shape[axis];
  }
  return offset;
}

}  // namespace

Type any_floating(Dice& dice) { return dice.pick({kFp32, kFp16, kBf16}); }

Type any_eight_bit(Dice& dice) { return dice.pick({kInt8, kE4m3, kE5m2}); }

Type any_quantised(Dice& dice) { return dice.pick({kInt8, kUint8, kUint4x2, kE4m3, kE5m2}); }

Type any_type(Dice& dice) {
  return dice.pick({any_floating(dice), any_floating(dice), any_quantised(dice),
                    dice.pick({kInt32, kBool, kMla656})});
}

Shape operator+(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

Shape thinned(Dice& dice, Shape shape) {
  for (int64_t& size : shape) size = dice.one_in(2) ? 1 : size;
  return shape;
}

void Tensors::choose_strides(flashattn_tensor& t, bool may_broadcast) {
  const bool is_packed = dice_.one_in(2);
  std::vector<int> finest_first(t.rank);
  std::iota(finest_first.rbegin(), finest_first.rend(), 0);
  if (!is_packed && t.rank > 1) {
    std::swap(finest_first[dice_.between(dice_.one_in(4) ? 0 : 1, t.rank - 1)],
              finest_first[dice_.between(1, t.rank - 1)]);
  }
  int64_t step = !is_packed && dice_.one_in(8) ? 2 : 1;
  for (const int axis : finest_first) {
    if (!is_packed && may_broadcast && dice_.one_in(8)) continue;
    // The stride of an axis of 1 means nothing.
    const bool is_idle = t.shape[axis] == 1 && dice_.one_in(8);
    t.strides[axis] = is_idle ? dice_.extreme() & INT64_MAX : step;
    step *= std::max<int64_t>(t.shape[axis], 1);
    if (!is_packed && dice_.one_in(3)) step += dice_.pick({1, 4, 8});
  }
}

flashattn_tensor* Tensors::make(Type type, const Shape& shape, bool is_output, bool may_broadcast) {
  flashattn_tensor& t = descriptors_.emplace_back();
  t.device_type = FLASHATTN_DEVICE_CPU;
  t.type_code = type.code;
  t.type_bits = type.bits;
  t.rank = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), t.shape);
  choose_strides(t, may_broadcast);
  t.capacity = span_of(t) * type.bytes();

  const size_t shift = dice_.one_in(4) ? dice_.between(1, 3) * type.bytes() : 0;
  const size_t size = shift + t.capacity;
  auto bytes = std::make_unique<unsigned char[]>(size);
  unsigned char* const start = bytes.get();
  has_any_bits_ |= fill(dice_, type, start + shift, t.capacity);
  t.data = t.capacity == 0 && dice_.one_in(2) ? nullptr : start + shift;
  blocks_.push_back({std::move(bytes), {start, start + size}, is_output});
  return &t;
}

flashattn_tensor* Tensors::ints(const Shape& shape, const Shape& values) {
  flashattn_tensor* t = make(kInt32, shape, false, false);
  const auto count = static_cast<int64_t>(values.size());
  const bool spoils = spoils_ && count > 0 && dice_.one_in(2);
  const int64_t victim = spoils ? dice_.between(0, count - 1) : -1;
  const bool spoils_many = spoils && dice_.one_in(3);
  for (int64_t n = 0; n < count; ++n) {
    const bool is_bad = n == victim || (spoils_many && dice_.one_in(2));
    static_cast<int32_t*>(t->data)[offset_of(*t, n)] =
        is_bad ? bad_number(values) : static_cast<int32_t>(values[n]);
  }
  spoilt_ |= spoils;
  Block& block = blocks_.back();
  std::copy_n(block.bytes.get(), block.original.size(), block.original.begin());
  return t;
}

flashattn_tensor* Tensors::opaque(int64_t bytes, const std::function<void(Tensor)>& write) {
  flashattn_tensor& t = descriptors_.emplace_back();
  auto memory = std::make_unique<unsigned char[]>(bytes);
  unsigned char* const start = memory.get();
  t.data = start;
  t.capacity = t.shape[0] = bytes;
  t.device_type = FLASHATTN_DEVICE_CPU;
  t.type_code = kUint8.code;
  t.type_bits = kUint8.bits;
  t.strides[0] = t.rank = 1;
  write(&t);
  for (bool spoils = spoils_ && bytes >= 4 && dice_.one_in(2); spoils; spoils = !dice_.one_in(20)) {
    const int32_t word = bad_number({0, 1});
    std::memcpy(start + 4 * dice_.between(0, bytes / 4 - 1), &word, sizeof word);
    spoilt_ = true;
  }
  blocks_.push_back({std::move(memory), {start, start + bytes}, false});
  return &t;
}

int32_t Tensors::bad_number(const Shape& values) {
  return static_cast<int32_t>(dice_.pick({dice_.extreme(), dice_.length(), dice_.among(values),
                                          dice_.among(values) + dice_.between(-2, 2)}));
}

flashattn_tensor* Tensors::slice(Tensor whole, int axis, int64_t first, int64_t size) {
  flashattn_tensor& t = descriptors_.emplace_back(*whole);
  t.shape[axis] = size;
  if (span_of(t) > 0) {
    const int64_t skipped = first * t.strides[axis] * Type{t.type_code, t.type_bits}.bytes();
    t.data = static_cast<unsigned char*>(t.data) + skipped;
    t.capacity -= skipped;
  }
  return &t;
}

bool Tensors::Block::is_intact() const {
  return std::equal(original.begin(), original.end(), bytes.get());
}

bool Tensors::inputs_are_intact() const {
  return std::all_of(blocks_.begin(), blocks_.end(),
                     [](const Block& block) { return block.is_output || block.is_intact(); });
}

bool Tensors::all_are_intact() const {
  return std::all_of(blocks_.begin(), blocks_.end(),
                     [](const Block& block) { return block.is_intact(); });
}

}  // namespace flashattn::fuzz
