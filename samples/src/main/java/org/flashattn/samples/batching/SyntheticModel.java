package org.flashattn.samples.batching;

import java.util.SplittableRandom;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Rotary;
import org.flashattn.Tensor;

/**
 * Stands in for a model's matrix products: token t's activations in layer l are row t + l of a
 * random table. The host keeps a copy, from which it can work out any result in fp64.
 */
final class SyntheticModel {
  static final DataType TYPE = DataType.BF16;

  private static final double ROTARY_BASE = 10_000;

  private final Workload sizes;
  private final int vocabulary;
  private final Tensor table;
  private final float[] hostTable;
  private final float[] cos;
  private final float[] sin;
  private final Rotary rotary;

  SyntheticModel(DeviceStream stream, Workload sizes, int vocabulary) {
    this.sizes = sizes;
    this.vocabulary = vocabulary;
    table = stream.tensor(TYPE, vocabulary + sizes.layers(), sizes.packedHeads(), sizes.headSize());
    SplittableRandom random = new SplittableRandom(1);
    float[] numbers = new float[Math.toIntExact(table.elements())];
    for (int i = 0; i < numbers.length; i++) {
      numbers[i] = (float) random.nextGaussian();
    }
    hostTable = table.copyFrom(numbers).toFloatArray();

    int pairs = sizes.headSize() / 2;
    cos = new float[sizes.maxLength() * pairs];
    sin = new float[cos.length];
    for (int i = 0; i < cos.length; i++) {
      int position = i / pairs;
      double angle = position * Math.pow(ROTARY_BASE, -(double) (i % pairs) / pairs);
      cos[i] = (float) Math.cos(angle);
      sin[i] = (float) Math.sin(angle);
    }
    rotary =
        Rotary.halves(
            stream.tensor(DataType.FP32, sizes.maxLength(), pairs).copyFrom(cos),
            stream.tensor(DataType.FP32, sizes.maxLength(), pairs).copyFrom(sin));
  }

  Workload sizes() {
    return sizes;
  }

  int vocabulary() {
    return vocabulary;
  }

  Rotary rotary() {
    return rotary;
  }

  /** Views the activations of consecutive tokens as [layers, count, packed heads, head size]. */
  Tensor activations(int firstToken, int count) {
    long row = (long) sizes.packedHeads() * sizes.headSize();
    return table
        .slice(0, firstToken, table.size(0))
        .strided(
            new long[] {sizes.layers(), count, sizes.packedHeads(), sizes.headSize()},
            new long[] {row, row, sizes.headSize(), 1});
  }

  /** Returns what one head of the token at {@code position} should give. */
  double[] expected(int[] tokens, int position, int layer, int head) {
    int keyHead = head / (sizes.queryHeads() / sizes.keyHeads());
    double[] query = rotate(vector(tokens[position], layer, head), position);
    double[] out = new double[query.length];
    double sum = 0;
    for (int j = 0; j <= position; j++) {
      double[] key = rotate(vector(tokens[j], layer, sizes.queryHeads() + keyHead), j);
      double[] value = vector(tokens[j], layer, sizes.firstValueHead() + keyHead);
      double dot = 0;
      for (int d = 0; d < query.length; d++) {
        dot += query[d] * key[d];
      }
      double weight = Math.exp(dot / Math.sqrt(query.length));
      sum += weight;
      for (int d = 0; d < out.length; d++) {
        out[d] += weight * value[d];
      }
    }
    for (int d = 0; d < out.length; d++) {
      out[d] /= sum;
    }
    return out;
  }

  private double[] vector(int token, int layer, int head) {
    double[] vector = new double[sizes.headSize()];
    int start = ((token + layer) * sizes.packedHeads() + head) * vector.length;
    for (int d = 0; d < vector.length; d++) {
      vector[d] = hostTable[start + d];
    }
    return vector;
  }

  private double[] rotate(double[] x, int position) {
    int pairs = x.length / 2;
    double[] rotated = new double[x.length];
    for (int n = 0; n < pairs; n++) {
      int angle = position * pairs + n;
      rotated[n] = toBf16(x[n] * cos[angle] - x[n + pairs] * sin[angle]);
      rotated[n + pairs] = toBf16(x[n + pairs] * cos[angle] + x[n] * sin[angle]);
    }
    return rotated;
  }

  /** Rounds to 8 significant bits, as append does when it stores a rotated query or key. */
  private static double toBf16(double x) {
    int shift = 7 - Math.getExponent(x);
    return Math.scalb(Math.rint(Math.scalb(x, shift)), -shift);
  }
}
