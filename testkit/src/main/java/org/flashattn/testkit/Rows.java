package org.flashattn.testkit;

import java.util.function.IntFunction;
import java.util.function.IntUnaryOperator;

/** One head of one sequence's queries, keys or values: a row of channels for each token. */
public final class Rows {
  /** Writes a token's channels into an array that the caller reuses. */
  private interface Reader {
    void read(int token, double[] into);
  }

  private final int channels;
  private final Reader reader;

  private Rows(int channels, Reader reader) {
    this.channels = channels;
    this.reader = reader;
  }

  /** Returns rows that follow each other in an array. */
  public static Rows packed(float[] data, int channels) {
    return of(data, channels, token -> token * channels);
  }

  /** Returns rows that lie anywhere in an array: {@code start} gives a token's first channel. */
  public static Rows of(float[] data, int channels, IntUnaryOperator start) {
    return new Rows(
        channels,
        (token, into) -> {
          int first = start.applyAsInt(token);
          for (int c = 0; c < into.length; c++) {
            into[c] = data[first + c];
          }
        });
  }

  /** Returns rows that are the first channels of what a function computes for each token. */
  public static Rows computed(int channels, IntFunction<double[]> row) {
    return new Rows(
        channels, (token, into) -> System.arraycopy(row.apply(token), 0, into, 0, channels));
  }

  /** Returns the length of each row. */
  public int channels() {
    return channels;
  }

  /** Returns a copy of a token's row. */
  public double[] get(int token) {
    return read(token, new double[channels]);
  }

  double[] read(int token, double[] into) {
    reader.read(token, into);
    return into;
  }
}
