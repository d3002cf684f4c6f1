// How forward and decoding read keys and values from a cache of any type. Quantised numbers are
// multiplied as they are stored, and their scales and zero points are applied around the products.
#pragma once

#include "gpu/amd/mfma/softmax.cuh"
#include "gpu/amd/mfma/widen.cuh"
#include "gpu/kernels/decode/scales.cuh"

namespace flashattn::gpu::amd {

// What a kernel is compiled for. uint8 stands for all caches of 8 bits.
template <Type kCache, int kHead, int kValue = kHead>
struct Config {
  static constexpr bool kQuantised = is_quantised(kCache);
  // What the matrix cores multiply. fp16 holds every quantised number exactly.
  static constexpr Type kOperand = kQuantised ? Type::kFp16 : kCache;
  static constexpr int kBits = 8 * bytes_of(kCache) / channels_per_element(kCache);
  static constexpr int kHeadSize = kHead;
  static constexpr int kValueSize = kValue;
};

// Gives use(the Config for a cache).
template <int kHeadSize, class Use>
auto with_config(Type cache, const Use& use) {
  if (cache == Type::kFp16) return use(Config<Type::kFp16, kHeadSize>{});
  if (cache == Type::kBf16) return use(Config<Type::kBf16, kHeadSize>{});
  if (cache == Type::kUint4x2) return use(Config<Type::kUint4x2, kHeadSize>{});
  return use(Config<Type::kUint8, kHeadSize>{});
}

// The per-channel scales and zero points of a head, without any per-token scale.
template <int kChannels>
struct ChannelScales {
  Quad scales[kChannels / 4];
  Quad zeros[kChannels / 4];
};

// A wave's LDS. It has the keys' scales before the steps, and the values' after them.
template <int kChannels>
union WaveTile {
  KeyTile<kChannels> keys;
  ChannelScales<kChannels> channels;
};

// Reads one head of a sequence's cache, one step ahead of the products.
template <class Config>
class CacheReader {
 public:
  using Tile = WaveTile<Config::kHeadSize>;

  FA_DEVICE CacheReader(const Attention& a, int batch, int query_head)
      : batch_(batch),
        head_(uniform(query_head / a.group())),
        k_by_token_(Config::kQuantised && scaled_by_token(a, a.k_quantisation.scales)),
        v_by_token_(Config::kQuantised && scaled_by_token(a, a.v_quantisation.scales)),
        value_unit_(v_by_token_) {}

  FA_DEVICE void stage_key_scales(const Attention& a, Tile& tile) const {
    stage(a.k_quantisation, k_by_token_, a.k.type, a.head_size, tile);
  }

  FA_DEVICE void stage_value_scales(const Attention& a, Tile& tile) const {
    stage(a.v_quantisation, v_by_token_, a.v.type, a.value_size, tile);
  }

  // Starts to load one fragment of a step, and the scales of all its keys. Lane i passes the
  // `place` of the step's i-th key.
  FA_DEVICE void prefetch(const Attention& a, KeyPlace place, int fragment) {
    next_keys_.load(a, a.k, head_, a.head_size, place, fragment);
    next_values_.load(a, a.v, head_, a.value_size, place, fragment);
    const auto load = [&](const Rows& scales) {
      return place.exists(a) ? *scales.row<float>(place.slot.page, place.slot.token, head_) : 0.0F;
    };
    if (k_by_token_) next_key_scale_ = load(a.k_quantisation.scales);
    if (v_by_token_) next_value_scale_ = load(a.v_quantisation.scales);
  }

  // Frees the registers of the step that was prefetched: its keys go to the tile, and its values to
  // take(pair, KeyFragment::transposed(pair)).
  template <class Take>
  FA_DEVICE void take_step(const Attention& a, Tile& tile, const Take& take) {
    const auto take_both = [&](const auto& keys, const auto& values) {
      tile.keys.store(keys);
#pragma unroll
      for (int pair = 0; pair < Config::kValueSize / 32; ++pair)
        take(pair, values.transposed(pair));
    };
    await_loads();
    sync_warp();
    if constexpr (Config::kQuantised) {
      with_widening<Config::kBits>(a.k.type, [&](const auto& widen_bytes) {
        take_both(widen(next_keys_, widen_bytes), widen(next_values_, widen_bytes));
      });
    } else {
      take_both(next_keys_, next_values_);
    }
    sync_warp();
    key_scale_ = next_key_scale_;
    value_scale_ = next_value_scale_;
  }

  // The rest apply per-token scales, and do nothing without them.

  template <int kSlabs, int kFragments>
  FA_DEVICE void scale_products(Quad (&products)[kSlabs][kFragments]) const {
    if (k_by_token_) scale_keys(products, key_scale_);
  }

  // Returns the rescale factor for the output so far. Call it before scale_weights.
  FA_DEVICE float raise_unit() { return v_by_token_ ? value_unit_.absorb(value_scale_) : 1; }

  template <int kSlabs, int kFragments>
  FA_DEVICE void scale_weights(Quad (&weights)[kSlabs][kFragments]) const {
    if (v_by_token_) scale_keys(weights, value_scale_);
  }

  // What the output accumulator has to be multiplied by at the end.
  FA_DEVICE float unit() const { return value_unit_.get() / kWeightGain<Config::kOperand>; }

 private:
  FA_DEVICE void stage(const Quantisation& quantisation, bool by_token, Type stored, int channels,
                       Tile& tile) const {
    if constexpr (!Config::kQuantised) return;
    sync_warp();
#pragma unroll 1
    for (int channel = lane_index(); channel < Config::kHeadSize; channel += kLanes) {
      const ChannelScale own(quantisation, by_token, batch_, head_, lesser(channel, channels - 1),
                             centre_of(stored));
      reinterpret_cast<float*>(tile.channels.scales)[channel] = own.scale;
      reinterpret_cast<float*>(tile.channels.zeros)[channel] = own.zero;
    }
    sync_warp();
  }

  template <int kSlabs, int kFragments>
  FA_DEVICE static void scale_keys(Quad (&x)[kSlabs][kFragments], float scale) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const Quad own = of_own_keys(scale, fragment);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) x[slab][fragment] *= own;
    }
  }

  const int batch_;
  const int head_;
  const bool k_by_token_;
  const bool v_by_token_;
  KeyFragment<Config::kHeadSize, Config::kBits> next_keys_;
  KeyFragment<Config::kValueSize, Config::kBits> next_values_;
  float next_key_scale_ = 0;
  float next_value_scale_ = 0;
  float key_scale_ = 0;
  float value_scale_ = 0;
  ValueUnit value_unit_;
};

}  // namespace flashattn::gpu::amd
