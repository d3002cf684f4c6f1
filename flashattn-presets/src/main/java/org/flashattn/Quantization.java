package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Optional;

/**
 * What the numbers in a quantised tensor mean: a stored u stands for (u - zero) * scale. Immutable.
 *
 * <p>The scale and the zero point are {@link DataType#FP32} tensors of the cache's rank, on its
 * device. Each axis is 1 or as long as the cache's, the last one counted in channels: [1, 1, 1, 1]
 * for the whole tensor, [1, 1, H, 1] for each head, [1, 1, H, D] for each head and channel, or the
 * cache's shape with 1 last for each token and head. Messages call them {@code k_scale}, {@code
 * k_zero}, {@code v_scale} and {@code v_zero}.
 *
 * <p>8-bit attention has other shapes: see {@link AttentionInputs#queryQuantization}.
 */
public final class Quantization {
  private final Tensor scale;
  private final Tensor zero;
  // The type whose range the scale was fitted to; null if only the caller knows it.
  private final DataType fitted;

  Quantization(Tensor scale, Tensor zero, DataType fitted) {
    this.fitted = fitted;
    this.scale = requireNonNull(scale, "scale is null");
    this.zero = zero;
  }

  /**
   * {@return a quantization whose zero point is 0}
   *
   * @param scale the factor on stored numbers
   */
  public static Quantization of(Tensor scale) {
    return new Quantization(scale, /* zero= */ null, /* fitted= */ null);
  }

  /**
   * {@return a quantization with a zero point}
   *
   * @param scale the factor on stored numbers
   * @param zero the stored number that stands for 0; it need not be whole, or within the type's
   *     range
   */
  public static Quantization of(Tensor scale, Tensor zero) {
    return new Quantization(scale, requireNonNull(zero, "zero is null"), /* fitted= */ null);
  }

  /**
   * Fits a scale for each head and channel, so that the type's range just covers the samples. The
   * unsigned types also get zero points. Later numbers that lie outside the range saturate.
   *
   * <p>This reads the samples on the CPU, and so waits for their stream.
   *
   * @param stream where to allocate the result
   * @param stored the cache's type, one of the 8-bit ones but MLA656. The result is refused with
   *     any other
   * @param samples [..., H, D]: finite keys, after rotary embedding, or values of at least one
   *     token, in FP16, BF16 or FP32 on any device
   * @return tensors of shape [1, 1, H, D], freed when they or the stream are closed
   */
  public static Quantization calibrate(DeviceStream stream, DataType stored, Tensor samples) {
    requireNonNull(stream, "stream is null");
    Calibration fit =
        new Calibration(
            requireNonNull(stored, "stored is null"), requireNonNull(samples, "samples is null"));
    long[] shape = {1, 1, samples.size(-2), samples.size(-1)};
    return Allocations.allOrNone(
        stream,
        allocations -> {
          Tensor scale = allocations.tensor(DataType.FP32, shape).copyFrom(fit.scales());
          Tensor zero = stored.isUnsigned() ? allocations.like(scale).copyFrom(fit.zeros()) : null;
          return new Quantization(scale, zero, stored);
        });
  }

  /** {@return the factor on stored numbers} */
  public Tensor scale() {
    return scale;
  }

  /** {@return the stored number that stands for 0, or nothing if that is 0} */
  public Optional<Tensor> zero() {
    return Optional.ofNullable(zero);
  }

  /** Another type's range would saturate most numbers, or use few of its codes. */
  void requireSuits(String scaleName, DataType stored) {
    if (fitted != null && fitted != stored) {
      throw new IllegalArgumentException(
          "%s was fitted to %s; expected one for %s, the type that it scales"
              .formatted(scaleName, fitted, stored));
    }
  }
}
