package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_append_args;

/**
 * Writes new keys and values to a cache, with rotary embedding and quantisation in the same pass.
 *
 * <p>An object holds the options, and is immutable: each option's method returns a new one.
 *
 * <pre>{@code
 * Append append = Append.rotary(Rotary.halves(cos, sin));
 * append.run(stream, AppendInputs.of(newKeys, newValues, k, v, lengths).queries(q));
 * }</pre>
 *
 * <p>Numbers are rounded to nearest, and saturate in the quantised types. A sequence that would
 * pass its capacity, or that has a bad length, page, parent or position, is left out altogether,
 * and reported as {@linkplain BadDataException bad data}. So is one with a NaN or an infinity for
 * an integer cache; the fp8 types keep either as NaN.
 */
public final class Append {
  private final Rotary rotary;
  private final boolean dynamicScales;

  private Append(Rotary rotary, boolean dynamicScales) {
    this.rotary = rotary;
    this.dynamicScales = dynamicScales;
  }

  /** {@return an append that rotates nothing} */
  public static Append plain() {
    return new Append(null, /* dynamicScales= */ false);
  }

  /**
   * {@return an append that first rotates the new keys, and the {@linkplain AppendInputs#queries
   * queries} if there are any}
   *
   * @param rotary the embedding
   */
  public static Append rotary(Rotary rotary) {
    return new Append(requireNonNull(rotary, "rotary is null"), /* dynamicScales= */ false);
  }

  /**
   * {@return this append with a scale computed for each new token and head} It writes them to the
   * scales of the inputs' {@link Quantization}s, which have the cache's shape with 1 last; zero
   * points stay as given, and the unsigned types need them. The inputs of a {@linkplain
   * KvCacheBuilder#dynamicScales cache with dynamic scales} imply this.
   */
  public Append dynamicScales() {
    return new Append(rotary, /* dynamicScales= */ true);
  }

  /**
   * Queues the append. In a hot loop, and under graph capture, use {@link #prepare} instead.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read and write
   */
  public void run(DeviceStream stream, AppendInputs inputs) {
    call(stream, inputs).run();
  }

  /**
   * Validates a call and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to read and write
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepare(DeviceStream stream, AppendInputs inputs) {
    return call(stream, inputs).prepare();
  }

  private Call<?> call(DeviceStream stream, AppendInputs inputs) {
    requireNonNull(inputs, "inputs is null");
    Operands operands = new Operands();
    flashattn_append_args args =
        operands.struct(flashattn_append_args.class, flashattn_append_args::new);
    args.size(Loader.sizeof(flashattn_append_args.class));
    if (rotary != null) {
      rotary.describe(args, operands);
    }
    inputs.describe(args, operands, dynamicScales);
    Call<?> append =
        new Call<>(
            stream, operands, args, FlashAttn::flashattn_append_plan, inputs.launcher(stream));
    return inputs.completed(append, stream, operands);
  }
}
