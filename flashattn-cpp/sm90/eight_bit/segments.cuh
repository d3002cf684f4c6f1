// The softmax of the 8-bit kernel. Keys go in segments, each with its own maximum and its own sum
// in the tensor cores, and segments are merged in fp32. So neither the range of an e4m3 weight nor
// the short mantissa of that sum has to span more than one segment, however many keys there are.
#pragma once

#include "cuda/softmax.cuh"
#include "sm90/eight_bit/fp8.cuh"

namespace flashattn::sm90 {

// The largest weight is 2 to this power, near the top of e4m3's range.
inline constexpr float kWeightLift = 8;

// What turns a block's products into scores, for the lane's two rows and for each 64 keys.
template <int kKeys>
struct Factors {
  float x[2][kKeys / 64];

  // That of a fragment's i-th element in row r.
  FA_DEVICE float of(int r, int i) const { return x[r][i / 16]; }

  // Multiplies, subtracts each row's shift, and leaves factors of 1.
  FA_DEVICE void apply(cuda::Fragment<kKeys>& products, float shift0 = 0, float shift1 = 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < products.kPerRow; ++i) {
        products.at(r, i) = __fmul_rn(products.at(r, i), of(r, i)) - (r == 0 ? shift0 : shift1);
      }
#pragma unroll
      for (int i = 0; i < kKeys / 64; ++i) x[r][i] = 1;
    }
  }

  // The largest score in row r. No factor is negative.
  FA_DEVICE float row_max(cuda::Fragment<kKeys>& products, int r) const {
    float top = -kInfinity;
#pragma unroll
    for (int first = 0; first < products.kPerRow; first += 16) {
      float own = products.at(r, first);
#pragma unroll
      for (int i = 1; i < 16; ++i) own = fmaxf(own, products.at(r, first + i));
      top = first == 0 ? own * of(r, first) : fmaxf(top, own * of(r, first));
    }
    return cuda::max_across<4>(top);
  }
};

// As Softmax::absorb, but with one instruction to scale and shift a product, and with lifted
// weights.
template <int kKeys>
FA_DEVICE cuda::Rescale absorb(cuda::Softmax& softmax, cuda::Fragment<kKeys>& products,
                               Factors<kKeys> factors, cuda::PackedFragment<kKeys / 2>& weights) {
  cuda::Rescale rescale;
  float shift[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float top = fmaxf(softmax.reference[r], factors.row_max(products, r));
    shift[r] = cuda::subtrahend(top);
    rescale.factor[r] = cuda::fast_exp2(softmax.reference[r] - shift[r]);
    softmax.reference[r] = top;
  }
  if (__any_sync(cuda::kAllLanes,
                 fmaxf(fabsf(shift[0]), fabsf(shift[1])) > cuda::kLargestReference)) {
    factors.apply(products, shift[0], shift[1]);
    shift[0] = shift[1] = 0;
    __syncwarp();  // keeps this a branch: as predicated instructions it would always be issued
  }
#pragma unroll
  for (int i = 0; i < products.kPerRow; ++i) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      products.at(r, i) = fmaf(products.at(r, i), factors.of(r, i), kWeightLift - shift[r]);
    }
  }
  float added[2];
  softmax.exponentiate(products, added);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    softmax.sum[r] = fmaf(softmax.sum[r], rescale.factor[r], added[r]);
#pragma unroll
    for (int i = 0; i < products.kPerRow; i += 4) {
      weights.at(r, i / 4) = pack_e4m3(products.at(r, i), products.at(r, i + 1),
                                       products.at(r, i + 2), products.at(r, i + 3));
    }
  }
  return rescale;
}

// A warp's output over the segments that have ended.
template <int kChannels>
class EarlierSegments {
 public:
  struct Buffer {
    float4 out[kChannels / 8][cuda::kLanes];
    float references[cuda::kWarpRows];
    float sums[cuda::kWarpRows];  // a quarter of each row's, as each of its lanes takes it
  };

  FA_DEVICE explicit EarlierSegments(Buffer& buffer) : buffer_(buffer) {}

  // Adds them to the current segment.
  FA_DEVICE void merge_into(cuda::Softmax& softmax, cuda::Fragment<kChannels>& out) const {
    if (empty_) return;
    merge(softmax, out, [&](int group, float4&, float4 x) {
      out.x[4 * group] = x.x;
      out.x[4 * group + 1] = x.y;
      out.x[4 * group + 2] = x.z;
      out.x[4 * group + 3] = x.w;
    });
  }

  // Takes the current segment in, and starts its softmax afresh.
  FA_DEVICE void take(cuda::Softmax& softmax, const cuda::Fragment<kChannels>& out) {
    if (empty_) {
      const int lane = cuda::lane_index();
#pragma unroll
      for (int group = 0; group < kChannels / 8; ++group) {
        const float* x = &out.x[4 * group];
        buffer_.out[group][lane] = {x[0], x[1], x[2], x[3]};
      }
    } else {
      merge(softmax, out, [](int, float4& stored, float4 x) { stored = x; });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = cuda::sum_across<4>(softmax.sum[r]);
      if (cuda::lane_index() % 4 == 0) {
        buffer_.references[cuda::fragment_row(r)] = softmax.reference[r];
        buffer_.sums[cuda::fragment_row(r)] = 0.25F * sum;
      }
    }
    __syncwarp();
    softmax = {};
    empty_ = false;
  }

 private:
  // Calls use(group, the stored numbers, the merged ones) for each 8 channels.
  template <class Use>
  FA_DEVICE void merge(cuda::Softmax& softmax, const cuda::Fragment<kChannels>& out,
                       const Use& use) const {
    float own[2];
    float earlier[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float reference = buffer_.references[cuda::fragment_row(r)];
      const float top = fmaxf(softmax.reference[r], reference);
      own[r] = cuda::fast_exp2(softmax.reference[r] - cuda::subtrahend(top));
      earlier[r] = cuda::fast_exp2(reference - cuda::subtrahend(top));
      softmax.sum[r] = softmax.sum[r] * own[r] + buffer_.sums[cuda::fragment_row(r)] * earlier[r];
      softmax.reference[r] = top;
    }
    const int lane = cuda::lane_index();
#pragma unroll
    for (int first = 0; first < kChannels / 8; first += kGroupsAtOnce) {
      float4 stored[kGroupsAtOnce];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) stored[i] = buffer_.out[first + i][lane];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        const float* x = &out.x[4 * (first + i)];
        const auto merged = [&](int n, float y) {
          return fmaf(y, earlier[n / 2], x[n] * own[n / 2]);
        };
        use(first + i, buffer_.out[first + i][lane],
            float4{merged(0, stored[i].x), merged(1, stored[i].y), merged(2, stored[i].z),
                   merged(3, stored[i].w)});
      }
      __syncwarp();  // keeps further reads from taking the registers
    }
  }

  static constexpr int kGroupsAtOnce = 8;

  Buffer& buffer_;
  bool empty_ = true;
};

}  // namespace flashattn::sm90
