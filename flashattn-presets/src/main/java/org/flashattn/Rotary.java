package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_append_args;

/**
 * A rotary position embedding, for {@link Append#rotary} or {@linkplain #run on its own}.
 * Immutable.
 *
 * <p>It takes R channels in pairs, and turns pair n of a token at position p from (x, y) into (x
 * cos[p, n] - y sin[p, n], x sin[p, n] + y cos[p, n]). The other channels stay as they are.
 */
public final class Rotary {
  private final long pairing;
  private final Tensor cos;
  private final Tensor sin;
  private final int start;

  private Rotary(long pairing, Tensor cos, Tensor sin, int start) {
    this.pairing = pairing;
    this.cos = requireNonNull(cos, "cos is null");
    this.sin = requireNonNull(sin, "sin is null");
    this.start = start;
  }

  /**
   * {@return an embedding that pairs the channels 2n and 2n + 1, as GPT-J does}
   *
   * @param cos {@link DataType#FP32} [positions, R / 2]
   * @param sin as cos
   */
  public static Rotary interleaved(Tensor cos, Tensor sin) {
    return new Rotary(FlashAttn.FLASHATTN_ROTARY_INTERLEAVED, cos, sin, 0);
  }

  /**
   * {@return an embedding that pairs the channels n and n + R / 2, as Hugging Face's Llama does}
   *
   * @param cos {@link DataType#FP32} [positions, R / 2]
   * @param sin as cos
   */
  public static Rotary halves(Tensor cos, Tensor sin) {
    return new Rotary(FlashAttn.FLASHATTN_ROTARY_HALVES, cos, sin, 0);
  }

  /**
   * {@return this embedding on the R channels from another than the first} Messages call it {@code
   * rotary_start}.
   *
   * @param channel 0 to D - R
   */
  public Rotary start(int channel) {
    return new Rotary(pairing, cos, sin, channel);
  }

  /**
   * Queues the rotation of a tensor in place. A stream's first one allocates 36 KiB, which stay
   * with it. In a hot loop, and under graph capture, use {@link #prepare} instead.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to rotate. A sequence with a bad position is left as it is, and reported as
   *     {@linkplain BadDataException bad data}
   */
  public void run(DeviceStream stream, RotaryInputs inputs) {
    Append.rotary(this).run(stream, asAppend(stream, inputs));
  }

  /**
   * Validates a rotation, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param inputs what to rotate
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepare(DeviceStream stream, RotaryInputs inputs) {
    return Append.rotary(this).prepare(stream, asAppend(stream, inputs));
  }

  private static AppendInputs asAppend(DeviceStream stream, RotaryInputs inputs) {
    return requireNonNull(inputs, "inputs is null")
        .asAppend(requireNonNull(stream, "stream is null").blanks());
  }

  void describe(flashattn_append_args args, Operands operands) {
    args.options(args.options() | pairing)
        .rotary_start(start)
        .cos(operands.input("cos", cos))
        .sin(operands.input("sin", sin));
  }
}
