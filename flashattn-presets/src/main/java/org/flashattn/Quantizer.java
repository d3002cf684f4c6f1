package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import java.util.Locale;
import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_quantize_args;

/**
 * Makes the codes and the scales of a tensor for 8-bit attention. {@link Attention#precision} does
 * so by itself; this is for tensors that are used more than once, or for other choices.
 *
 * <p>An object holds the options, and is immutable.
 *
 * <pre>{@code
 * try (QuantizerResult keys = Quantizer.perBlock(DataType.INT8, 128).quantize(stream, k)) {
 *   AttentionInputs inputs =
 *       AttentionInputs.of(queryCodes, keys.codes(), valueCodes).keyQuantization(keys.quantization());
 *   Attention.causal().scaleBlock(128).forward(stream, inputs, into);
 * }
 * }</pre>
 *
 * <p>The numbers that share a scale are divided by it and rounded to nearest. It is their largest
 * magnitude over the type's, or 1 if that is 0 or there are none. Scales have four axes, even those
 * of a ragged tensor.
 *
 * <p>A NaN or an infinity never becomes a number. It makes the scale NaN for {@link DataType#INT8},
 * and has the code of NaN in fp8.
 */
public final class Quantizer {
  private static final int BLOCK_MULTIPLE = 64;

  private enum Per {
    TENSOR,
    HEAD,
    CHANNEL,
    BLOCK
  }

  private final DataType type;
  private final Per per;
  private final int block;
  private final boolean centered;

  private Quantizer(DataType type, Per per, int block, boolean centered) {
    if (!requireNonNull(type, "type is null").isEightBitOperand()) {
      throw new IllegalArgumentException("type is " + type + "; expected INT8, E4M3 or E5M2");
    }
    this.type = type;
    this.per = per;
    this.block = block;
    this.centered = centered;
  }

  /**
   * {@return a quantiser with one scale, [1, 1, 1, 1]}
   *
   * @param type that of the codes: INT8, E4M3 or E5M2
   */
  public static Quantizer perTensor(DataType type) {
    return new Quantizer(type, Per.TENSOR, 0, /* centered= */ false);
  }

  /**
   * {@return a quantiser with a scale for each sequence and head, [B, 1, H, 1]}
   *
   * @param type that of the codes: INT8, E4M3 or E5M2
   */
  public static Quantizer perHead(DataType type) {
    return new Quantizer(type, Per.HEAD, 0, /* centered= */ false);
  }

  /**
   * {@return a quantiser for values, with a scale for each sequence, head and channel, [B, 1, H,
   * D]}
   *
   * @param type that of the codes: INT8, E4M3 or E5M2
   */
  public static Quantizer perChannel(DataType type) {
    return new Quantizer(type, Per.CHANNEL, 0, /* centered= */ false);
  }

  /**
   * {@return a quantiser for queries and keys, with a scale for each head and block of a sequence's
   * tokens, [B, blocks, H, 1]} The blocks must cover the longest sequence. For a ragged tensor,
   * whose lengths only the device knows, {@link #quantize(DeviceStream, QuantizerInputs)} allocates
   * enough for a sequence with all of the tokens.
   *
   * @param type that of the codes: INT8, E4M3 or E5M2
   * @param tokens a positive multiple of 64, which {@link Attention#scaleBlock} needs too
   */
  public static Quantizer perBlock(DataType type, int tokens) {
    if (tokens <= 0 || tokens % BLOCK_MULTIPLE != 0) {
      throw new IllegalArgumentException(
          "tokens is %s; expected a positive multiple of %s".formatted(tokens, BLOCK_MULTIPLE));
    }
    return new Quantizer(type, Per.BLOCK, tokens, /* centered= */ false);
  }

  /**
   * {@return this quantiser with each channel's mean over its sequence subtracted first} That
   * leaves more of the type's range to what tells keys apart. It does not change attention's
   * output, except through sinks or a softcap, but lowers each score, and so the log-sum-exp, by
   * scale * q * mean.
   */
  public Quantizer centered() {
    return new Quantizer(type, per, block, /* centered= */ true);
  }

  /**
   * Queues the quantisation of a dense batch, as {@link #quantize(DeviceStream, QuantizerInputs)}
   * does.
   *
   * @param stream a stream on the tensor's device
   * @param input [B, S, H, D]
   * @return the codes, the scales and, if centred, the mean
   */
  public QuantizerResult quantize(DeviceStream stream, Tensor input) {
    return quantize(stream, QuantizerInputs.of(input));
  }

  /**
   * Allocates the outputs and queues the quantisation. In a hot loop, and under graph capture, use
   * {@link #prepare} instead.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @return packed tensors, freed when the result or the stream is closed. Tokens that are part of
   *     no sequence have the code 0
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public QuantizerResult quantize(DeviceStream stream, QuantizerInputs inputs) {
    requireNonNull(stream, "stream is null");
    long[] sizes = requireNonNull(inputs, "inputs is null").sizes();
    return Allocations.allOrNone(
        stream,
        allocations -> {
          Tensor codes = allocations.tensor(type, inputs.input().shape());
          QuantizerResult result =
              QuantizerResult.of(
                  inputs.mayHavePadding() ? allocations.cleared(codes) : codes,
                  allocations.tensor(DataType.FP32, scaleShape(sizes)));
          if (centered) {
            result =
                result.withMean(allocations.tensor(DataType.FP32, sizes[0], 1, sizes[2], sizes[3]));
          }
          quantize(stream, inputs, result);
          return result;
        });
  }

  /**
   * Queues the quantisation into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @param into where to write; it must not overlap the inputs or itself
   */
  public void quantize(DeviceStream stream, QuantizerInputs inputs, QuantizerResult into) {
    call(stream, inputs, into).run();
  }

  /**
   * Validates a call and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read
   * @param into where to write; it must not overlap the inputs or itself
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepare(DeviceStream stream, QuantizerInputs inputs, QuantizerResult into) {
    return call(stream, inputs, into).prepare();
  }

  /** {@return the options, such as "INT8 per block of 128, centered"} */
  @Override
  public String toString() {
    String sharing = per.name().toLowerCase(Locale.ROOT) + (per == Per.BLOCK ? " of " + block : "");
    return type + " per " + sharing + (centered ? ", centered" : "");
  }

  private long[] scaleShape(long[] sizes) {
    return switch (per) {
      case TENSOR -> new long[] {1, 1, 1, 1};
      case HEAD -> new long[] {sizes[0], 1, sizes[2], 1};
      case CHANNEL -> new long[] {sizes[0], 1, sizes[2], sizes[3]};
      case BLOCK -> new long[] {sizes[0], Math.max(sizes[1] - 1, 0) / block + 1, sizes[2], 1};
    };
  }

  /** The C ABI reads these options off the outputs, so a mismatch would go unnoticed there. */
  private void requireMatch(long[] sizes, QuantizerResult into) {
    if (into.codes().type() != type) {
      throw new IllegalArgumentException(
          "codes is %s; expected type %s".formatted(into.codes(), type));
    }
    Tensor scale = into.quantization().scale();
    long[] expected = scaleShape(sizes);
    if (per != Per.BLOCK && !Arrays.equals(scale.shape(), expected)) {
      throw new IllegalArgumentException(
          "scale is %s; expected shape %s, for %s"
              .formatted(scale, Arrays.toString(expected), this));
    }
    if (into.hasMean() != centered) {
      throw new IllegalArgumentException(
          "into has %s mean; expected one if, and only if, the quantiser is centered"
              .formatted(centered ? "no" : "a"));
    }
  }

  private Call<flashattn_quantize_args> call(
      DeviceStream stream, QuantizerInputs inputs, QuantizerResult into) {
    requireMatch(
        requireNonNull(inputs, "inputs is null").sizes(), requireNonNull(into, "into is null"));
    Operands operands = new Operands();
    flashattn_quantize_args args =
        operands.struct(flashattn_quantize_args.class, flashattn_quantize_args::new);
    args.size(Loader.sizeof(flashattn_quantize_args.class))
        .options(per == Per.BLOCK ? FlashAttn.FLASHATTN_SCALE_BLOCK : 0)
        .scale_block(block);
    inputs.describe(args, operands);
    into.describe(args, operands);
    return new Call<>(
        stream, operands, args, FlashAttn::flashattn_quantize_plan, FlashAttn::flashattn_quantize);
  }
}
