package org.flashattn.jlama;

import com.github.tjake.jlama.safetensors.Config;
import org.flashattn.DataType;
import org.flashattn.Rotary;
import org.flashattn.RotaryInputs;
import org.flashattn.Tensor;

/**
 * Jlama's rotary embedding. It indexes its table by the channel among all heads, so each key head
 * and its queries stand two positions after those of the head before. Scores do not show that, but
 * the stored keys do.
 */
final class Rotation {
  private static final int POSITIONS_PER_HEAD = 2;

  private Rotation() {}

  /** Rotates [1, tokens, heads, size] in place, from position {@code start} on. */
  static void apply(Scope scope, Config config, int start, Tensor q, Tensor k) {
    if (config.ropeFreqs.isEmpty()) {
      return;
    }
    int tokens = (int) q.size(1);
    int heads = config.numberOfKeyValueHeads;
    int[] positions = new int[heads * tokens];
    for (int i = 0; i < positions.length; i++) {
      positions[i] = i / tokens * POSITIONS_PER_HEAD + i % tokens;
    }
    Tensor places = scope.tensor(DataType.INT32, heads, tokens).copyFrom(positions);
    Tensor table = table(scope, config, start, positions[positions.length - 1] + 1);
    Rotary rotary = Rotary.halves(table.select(0, 0), table.select(0, 1));
    for (Tensor x : new Tensor[] {q, k}) {
      Tensor byKeyHead = x.reshape(tokens, heads, -1, config.headSize).transpose(0, 1);
      rotary.run(scope.stream(), RotaryInputs.of(byKeyHead).positions(places));
    }
  }

  /** The cosines and then the sines of some positions. */
  private static Tensor table(Scope scope, Config config, int start, int rows) {
    if (start + rows > config.contextLength) {
      throw new IndexOutOfBoundsException(
          "Jlama's rotary table has " + config.contextLength + " rows; needed " + (start + rows));
    }
    float[][] pairs = config.ropeFreqs.orElseThrow();
    int half = config.headSize / 2;
    float[] values = new float[2 * rows * half];
    for (int i = 0; i < rows * half; i++) {
      values[i] = pairs[start * half + i][0];
      values[rows * half + i] = pairs[start * half + i][1];
    }
    return scope.tensor(DataType.FP32, 2, rows, half).copyFrom(values);
  }
}
