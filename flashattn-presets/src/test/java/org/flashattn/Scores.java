package org.flashattn;

import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntToDoubleFunction;

/** Seeded scores of shape [batch, heads, rows, columns], with the options of their softmax. */
final class Scores {
  static final List<DataType> TYPES = List.of(DataType.FP32, DataType.FP16, DataType.BF16);

  private static final float[] NORMAL = normalNumbers();

  final DataType type;
  final long[] shape;
  final int columns;
  final float[] values;
  private boolean causal;
  private Long diagonal;
  private double scale = 1;

  Scores(DataType type, int batch, int heads, int rows, int columns) {
    this.type = type;
    this.shape = new long[] {batch, heads, rows, columns};
    this.columns = columns;
    values = normal(31L * rows + columns, batch * heads * rows * columns, 2, type);
  }

  /** Goes round the types as the turn counts up. */
  static DataType typeInTurn(int turn) {
    return TYPES.get(turn % TYPES.size());
  }

  /** Normal numbers times a factor, rounded to a type. */
  static float[] normal(long seed, int count, float factor, DataType type) {
    SplittableRandom random = new SplittableRandom(seed);
    float[] values = new float[count];
    for (int i = 0; i < count; i++) {
      values[i] = Numbers.round(factor * NORMAL[random.nextInt(NORMAL.length)], type);
    }
    return values;
  }

  private static float[] normalNumbers() {
    SplittableRandom random = new SplittableRandom(1);
    float[] values = new float[1 << 14];
    for (int i = 0; i < values.length; i++) {
      values[i] = (float) random.nextGaussian();
    }
    return values;
  }

  /** Null takes the default diagonal. */
  Scores causal(Long diagonal) {
    causal = true;
    this.diagonal = diagonal;
    return this;
  }

  Scores scale(double scale) {
    this.scale = (float) scale;
    return this;
  }

  /** Adds a term to each score, by its packed index. */
  Scores plus(IntToDoubleFunction term) {
    for (int i = 0; i < values.length; i++) {
      values[i] = Numbers.round((float) (values[i] + term.applyAsDouble(i)), type);
    }
    return this;
  }

  int rows() {
    return (int) (shape[0] * shape[1] * shape[2]);
  }

  Softmax options() {
    Softmax softmax = causal ? Softmax.causal() : Softmax.full();
    softmax = diagonal == null ? softmax : softmax.diagonal(diagonal);
    return scale == 1 ? softmax : softmax.scale(scale);
  }

  /** The scores with NaN wherever they are hidden, when they follow some old columns. */
  float[] withNanHidden(int old) {
    float[] marked = values.clone();
    for (int row = 0; row < rows(); row++) {
      Arrays.fill(marked, row * columns + visible(row, old), (row + 1) * columns, Float.NaN);
    }
    return marked;
  }

  /** A row's scaled scores in fp64, with negative infinity where they are hidden. */
  double[] logits(int row, int old) {
    double[] logits = new double[columns];
    int visible = visible(row, old);
    Arrays.setAll(
        logits, c -> c < visible ? scale * values[row * columns + c] : Double.NEGATIVE_INFINITY);
    return logits;
  }

  private int visible(int row, int old) {
    long edge = diagonal == null ? old + columns - shape[2] : diagonal;
    return causal ? (int) Math.max(0, Math.min(columns, row % shape[2] + edge + 1 - old)) : columns;
  }

  @Override
  public String toString() {
    return type + " " + Arrays.toString(shape) + ", " + options();
  }
}
