package org.flashattn.samples.tools.bench;

import java.util.Optional;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;

/**
 * Moves the scores far from 0, through the first channel of q and k.
 *
 * @param first what the first key's scores gain
 * @param last what the last key's gain; those between lie on a line
 */
record Logits(int first, int last) {
  private static final float QUERY_CHANNEL = 16;

  static Optional<Logits> take(Words words) {
    int offset = words.optionalNumber("offset");
    int rise = words.optionalNumber("rising");
    return offset + rise == 0 ? Optional.empty() : Optional.of(new Logits(offset, offset + rise));
  }

  void applyTo(Activations x) {
    float[] channel = new float[Math.toIntExact(x.k().size(-3))];
    for (int key = 0; key < channel.length; key++) {
      double gain = first + (double) (last - first) * key / Math.max(1, channel.length - 1);
      channel[key] = (float) (gain * Math.sqrt(x.shape().headSize()) / QUERY_CHANNEL);
    }
    setFirstChannel(x, x.q(), QUERY_CHANNEL);
    setFirstChannel(x, x.k(), channel);
  }

  /** Takes one number, or one for each token. */
  private static void setFirstChannel(Activations x, Tensor tensor, float... numbers) {
    Tensor channel = tensor.select(-1, 0);
    Tensor source = x.stream().tensor(DataType.FP32, numbers.length, 1).copyFrom(numbers);
    channel.copyFrom(source.broadcast(channel.shape()));
  }
}
