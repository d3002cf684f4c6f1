package org.flashattn;

/** A result of online softmax inside guard zones, to be held against fp64 row by row. */
final class RowOutputs {
  private static final double FP32_ERROR = Numbers.roundoff(DataType.FP32);

  private final DataType type;
  private final int width;
  private final Placed numbers;
  private final Placed lse;
  private final Mismatches wrongNumbers = new Mismatches("the output", "row", "column");
  private final Mismatches wrongLse = new Mismatches("lse", "row");
  private float[] actual;
  private float[] actualLse;

  RowOutputs(DeviceStream stream, DataType type, long[] shape, Arrangement arrangement) {
    this.type = type;
    width = (int) shape[3];
    numbers = new Placed(stream, type, shape, arrangement);
    lse = new Placed(stream, DataType.FP32, withColumns(shape, 1), arrangement);
    numbers.poison();
    lse.poison();
  }

  static long[] withColumns(long[] shape, long columns) {
    return new long[] {shape[0], shape[1], shape[2], columns};
  }

  /** An input amid NaN. */
  static Tensor input(
      DeviceStream stream, DataType type, long[] shape, Arrangement arrangement, float[] values) {
    return new Placed(stream, type, shape, arrangement).fill(values).view(false);
  }

  Tensor numbers() {
    return numbers.view(false);
  }

  Tensor lse() {
    return lse.view(false).select(-1, 0);
  }

  /** Fetches the results, and checks the guard zones. */
  void read(String context) {
    actual = numbers.read(context + ", the output");
    actualLse = lse.read(context + ", lse");
  }

  /** Each number may be off by so many roundings of its size, which is the sum of its terms'. */
  void expect(int row, double[] expected, double[] sizes, int roundings, double expectedLse) {
    double relative = roundings * Numbers.roundoff(type) + (type == DataType.FP32 ? 0 : FP32_ERROR);
    double negligible = Numbers.negligible(type);
    for (int c = 0; c < width; c++) {
      double bound = sizes[c] == 0 ? 0 : relative * sizes[c] + negligible;
      if (Mismatches.isOff(actual[row * width + c], expected[c], bound)) {
        wrongNumbers.add(actual[row * width + c], expected[c], bound, row, c);
      }
    }
    double bound = Double.isInfinite(expectedLse) ? 0 : FP32_ERROR + 1e-6 * Math.abs(expectedLse);
    if (Mismatches.isOff(actualLse[row], expectedLse, bound)) {
      wrongLse.add(actualLse[row], expectedLse, bound, row);
    }
  }

  void requireRight(String context) {
    wrongLse.requireNone(context);
    wrongNumbers.requireNone(context);
  }
}
