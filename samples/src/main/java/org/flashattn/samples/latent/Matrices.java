package org.flashattn.samples.latent;

import java.util.SplittableRandom;

/** What a DeepSeek layer has before attention: its up-projections, and some tokens' activations. */
final class Matrices {
  /** The channels of a token's compressed keys and values. */
  static final int COMPRESSED = 512;

  /** The channels of a head's value, and those of its key and query that are not rotated. */
  static final int PLAIN = 128;

  static final int ROTARY = 64;

  final int tokens;
  final int heads;

  /** [heads][PLAIN][COMPRESSED]: each makes a head's key, or value, from a compressed token. */
  final float[][][] keyUp;

  final float[][][] valueUp;

  /** [tokens][COMPRESSED]. */
  final float[][] compressed;

  /** [tokens][ROTARY], not yet rotated. All heads share them. */
  final float[][] rotaryKeys;

  /** [tokens][heads][PLAIN]. */
  final float[][][] plainQueries;

  /** [tokens][heads][ROTARY], not yet rotated. */
  final float[][][] rotaryQueries;

  /** Draws them so that each channel of a query, key or value has a variance of 1. */
  Matrices(int tokens, int heads) {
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

  /** Returns how far a pair of neighbouring rotary channels turns at a position. */
  static double angle(int position, int pair) {
    return position * Math.pow(10_000, -2.0 * pair / ROTARY);
  }

  static float[] times(float[][] matrix, float[] vector) {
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
