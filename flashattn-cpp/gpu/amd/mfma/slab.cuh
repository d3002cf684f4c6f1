// A slab's queries, softmax state and output, in forward and decoding.
#pragma once

#include "gpu/amd/mfma/cache.cuh"
#include "gpu/amd/mfma/products.cuh"
#include "gpu/amd/mfma/scores.cuh"

namespace flashattn::gpu::amd {

template <class Config>
class Slab {
 public:
  using Scales = ChannelScales<Config::kHeadSize>;

  // The scales `keys`, like `values` below, are read only for a quantised cache.
  FA_DEVICE void start(const Attention& a, const Sequence& sequence, int b, int head, int query,
                       const Scales& keys) {
    row_ = {b, head, query, sequence.keys_of(query)};
    factor_ = a.scale;
    queries_.load(a.q.row<const uint16_t>(b, sequence.q_start + query, head), a.head_size);
    if constexpr (Config::kQuantised) fold(keys, a.q.type);
  }

  FA_DEVICE const QueryRow& row() const { return row_; }

  // `keys` are KeyTile::operands(pair). Pair 0 comes first, and starts the products.
  FA_DEVICE void multiply_keys(int pair, Words<4> keys, Quad& products) const {
    if (pair == 0) products = start_;
    queries_.template multiply_keys<kOperand>(pair, keys, products);
  }

  // Both turn products into scores. Masking to the band is left to the caller.
  template <int kFragments>
  FA_DEVICE void scale(Quad (&products)[kFragments]) const {
    scale_and_cap(products, factor_, 0);
  }

  template <int kFragments>
  FA_DEVICE void apply_options(Quad (&products)[kFragments], const Attention& a,
                               const Sequence& sequence, int step) const {
    scale_and_cap(products, factor_, a.softcap);
    modify_scores(products, a, sequence, row_, step);
  }

  // Turns scores into weights. `factor` is an extra rescale of the output so far.
  template <int kFragments>
  FA_DEVICE void absorb(Quad (&scores)[kFragments], float factor) {
    factor *= softmax_.absorb(scores);
    out_.rescale(factor);
    if constexpr (Config::kQuantised) weight_sum_ *= factor;
  }

  // `values` are KeyFragment::transposed(pair).
  FA_DEVICE void add_values(int pair, Words<4> values, Quad weights) {
    constexpr uint32_t kFp16Ones = 0x3C003C00;
    const Operand rounded = round_weights<kOperand>(weights);
    if (Config::kQuantised && pair == 0) {
      weight_sum_ = multiply<kOperand>(Operand(kFp16Ones), rounded, weight_sum_);
    }
    out_.template add<kOperand>(pair, values, rounded);
  }

  FA_DEVICE SoftmaxState state() const { return softmax_.state(); }

  // As in Output, but dequantised and multiplied by `unit`.
  template <class Use>
  FA_DEVICE void for_each_quad(int channels, const Scales& values, float unit,
                               const Use& use) const {
    out_.for_each_quad(channels, [&](int channel, Quad sums) {
      if constexpr (Config::kQuantised) {
        sums = (sums - values.zeros[channel / 4] * weight_sum_[0]) * values.scales[channel / 4];
      }
      use(channel, sums * unit);
    });
  }

 private:
  static constexpr Type kOperand = Config::kOperand;

  // Rewrites the queries as fp16, times the keys' scales and the power of two that puts each row's
  // largest number near 2^14. The keys' zero points go into the products' starting value.
  FA_DEVICE void fold(const Scales& keys, Type type) {
    constexpr int kQuads = Config::kHeadSize / kSide;
    const int first = queries_.first_channel() / 4;
    const auto place = [&](int quad) { return first + quad / 2 * 8 + quad % 2; };
    Quad scaled[kQuads];
    float largest = 0;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Operand bits = queries_.operand(quad);
      scaled[quad] =
          type == Type::kBf16 ? unpack_quad<Type::kBf16>(bits) : unpack_quad<Type::kFp16>(bits);
      scaled[quad] *= keys.scales[place(quad)];
      largest = fmaxf(largest, largest_of(__builtin_elementwise_abs(scaled[quad])));
    }
    const uint32_t exponent = clamped(bit_cast<uint32_t>(column_max(largest)) >> 23, 16U, 254U);
    Quad offset = 0;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const Operand bits =
          pack_quad<kOperand>(scaled[quad] * bit_cast<float>((268 - exponent) << 23));
      queries_.set_operand(quad, bits);
      offset += unpack_quad<kOperand>(bits) * keys.zeros[place(quad)];
    }
    start_ = -column_sum(sum_of(offset));
    factor_ *= bit_cast<float>((exponent - 14) << 23);
  }

  QueryRow row_;
  Queries<Config::kHeadSize> queries_;
  float start_ = 0;  // scale * q . k = factor_ * (start_ + queries_ . widened key)
  float factor_;
  Softmax softmax_;
  Output<Config::kValueSize> out_;
  Quad weight_sum_ = 0;  // of the weights as rounded, which multiplies the zero points; four copies
};

}  // namespace flashattn::gpu::amd
