package org.flashattn.samples.examples;

import java.util.SplittableRandom;

/** Stands in for a DeepSeek layer: random up-projections, and some tokens' random activations. */
public final class LatentModel {
  /** The channels of a token's compressed keys and values. */
  public static final int COMPRESSED = 512;

  /** The channels of a head's value, and those of its key and query that are not rotated. */
  public static final int PLAIN = 128;

  /** The rotated channels of a key and a query. */
  public static final int ROTARY = 64;

  /** The length of the sequence. */
  public final int tokens;

  /** The number of query heads. */
  public final int heads;

  /** [heads][PLAIN][COMPRESSED]: each makes a head's key from a compressed token. */
  public final float[][][] keyUp;

  /** Likewise, for its value. */
  public final float[][][] valueUp;

  /** [tokens][COMPRESSED]. */
  public final float[][] compressed;

  /** [tokens][ROTARY], not yet rotated. All heads share them. */
  public final float[][] rotaryKeys;

  /** [tokens][heads][PLAIN]. */
  public final float[][][] plainQueries;

  /** [tokens][heads][ROTARY], not yet rotated. */
  public final float[][][] rotaryQueries;

  /** Draws them so that each channel of a query, key or value has a variance of 1. */
  public LatentModel(int tokens, int heads) {
    this.tokens = tokens;
    this.heads = heads;
    SplittableRandom random = new SplittableRandom(1);
    keyUp = normal(random, heads, PLAIN, COMPRESSED, 1 / Math.sqrt(COMPRESSED));
    valueUp = normal(random, heads, PLAIN, COMPRESSED, 1 / Math.sqrt(COMPRESSED));
    compressed = normal(random, 1, tokens, COMPRESSED, 1)[0];
    rotaryKeys = normal(random, 1, tokens, ROTARY, 1)[0];
    plainQueries = normal(random, tokens, heads, PLAIN, 1);
    rotaryQueries = normal(random, tokens, heads, ROTARY, 1);
  }

  /** Multiplies a vector by a matrix. */
  public static float[] times(float[][] matrix, float[] vector) {
    float[] product = new float[matrix.length];
    for (int row = 0; row < matrix.length; row++) {
      for (int column = 0; column < vector.length; column++) {
        product[row] += matrix[row][column] * vector[column];
      }
    }
    return product;
  }

  static float[] transposeTimes(float[][] matrix, float[] vector) {
    float[] product = new float[matrix[0].length];
    for (int row = 0; row < matrix.length; row++) {
      for (int column = 0; column < product.length; column++) {
        product[column] += matrix[row][column] * vector[row];
      }
    }
    return product;
  }

  private static float[][][] normal(
      SplittableRandom random, int count, int rows, int columns, double deviation) {
    float[][][] matrices = new float[count][rows][columns];
    for (float[][] matrix : matrices) {
      for (float[] row : matrix) {
        for (int column = 0; column < columns; column++) {
          row[column] = (float) random.nextGaussian(0, deviation);
        }
      }
    }
    return matrices;
  }
}
