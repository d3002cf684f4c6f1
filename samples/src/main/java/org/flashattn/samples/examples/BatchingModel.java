package org.flashattn.samples.examples;

import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * Stands in for a model's matrix products: token t's activations in layer l are row t + l of a
 * random table. A token's heads lie side by side, as a fused projection leaves them: q, k, then v.
 *
 * @param layers the number of layers
 * @param queryHeads the heads of q
 * @param keyHeads the heads of k, and of v
 * @param maxPrompt the longest prompt that a request has
 * @param maxAnswer the longest answer
 * @param table [vocabulary + layers, heads of q, k and v, head size]
 */
public record BatchingModel(
    int layers, int queryHeads, int keyHeads, int maxPrompt, int maxAnswer, Tensor table) {
  /** The number of different tokens. One step takes consecutive ones, and so no more than this. */
  static final int VOCABULARY = 2048;

  /** Returns the heads of an 8-billion-parameter model on a GPU, and fewer on the CPU. */
  public static BatchingModel suiting(DeviceStream stream) {
    return stream.device().isCpu()
        ? new BatchingModel(2, 8, 2, 128, 64, table(stream, 2, 8 + 2 * 2, 64))
        : new BatchingModel(8, 32, 8, 1024, 512, table(stream, 8, 32 + 2 * 8, 128));
  }

  private static Tensor table(DeviceStream stream, int layers, int heads, int headSize) {
    Tensor table = stream.tensor(DataType.BF16, VOCABULARY + layers, heads, headSize);
    return new RandomTensors(stream).fill(table);
  }

  /** Returns the channels of each head. */
  public int headSize() {
    return (int) table.size(2);
  }

  int maxLength() {
    return maxPrompt + maxAnswer;
  }

  /** Views the activations of consecutive tokens as [layers, count, heads, head size]. */
  Tensor activations(int firstToken, int count) {
    long row = table.size(1) * headSize();
    return table
        .slice(0, firstToken, table.size(0))
        .strided(
            new long[] {layers, count, table.size(1), headSize()},
            new long[] {row, row, headSize(), 1});
  }
}
