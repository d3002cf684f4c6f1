package org.flashattn.samples.examples;

import static org.flashattn.DataType.BF16;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/** One causal attention layer, with the sizes of an 8-billion-parameter language model. */
public final class Demo {
  /** The heads of q. */
  public static final int QUERY_HEADS = 32;

  /** The heads of k and v, each of which serves four query heads. */
  public static final int KEY_HEADS = 8;

  /** The channels of each head. */
  public static final int HEAD_SIZE = 128;

  private static final long TIMING_NANOS = 500_000_000;

  private Demo() {}

  /** Runs a prompt of 2,048 tokens on the best device. */
  public static void main(String[] args) {
    try (DeviceStream stream = Device.best().newStream()) { // Closing it frees its tensors.
      RandomTensors random = new RandomTensors(stream);
      Tensor q = random.fill(stream.tensor(BF16, 1, 2048, QUERY_HEADS, HEAD_SIZE));
      Tensor k = random.fill(stream.tensor(BF16, 1, 2048, KEY_HEADS, HEAD_SIZE));
      Tensor v = random.fill(stream.tensor(BF16, 1, 2048, KEY_HEADS, HEAD_SIZE));
      Tensor out = stream.tensor(BF16, q.shape());

      PreparedCall call = prepare(stream, q, k, v, out);
      System.out.println(call.plan().kernel() + " takes " + fastestMillis(stream, call) + " ms");
      System.out.println(out + " starts with " + out.toFloatArray()[0]);
    }
  }

  /** Checks the call and chooses its kernel once, so that each run allocates nothing. */
  public static PreparedCall prepare(
      DeviceStream stream, Tensor q, Tensor k, Tensor v, Tensor out) {
    return Attention.causal().prepare(stream, AttentionInputs.of(q, k, v), AttentionResult.of(out));
  }

  /** Runs a call for half a second, and returns its shortest time by the host's clock. */
  public static double fastestMillis(DeviceStream stream, PreparedCall call) {
    long fastest = Long.MAX_VALUE;
    long spent = 0;
    while (spent < TIMING_NANOS) {
      long start = System.nanoTime();
      call.run();
      stream.synchronize(); // On a GPU, run only queues the work.
      long nanos = System.nanoTime() - start;
      fastest = Math.min(fastest, nanos);
      spent += nanos;
    }
    return fastest / 1e6;
  }
}
