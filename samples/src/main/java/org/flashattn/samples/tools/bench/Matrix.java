package org.flashattn.samples.tools.bench;

import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * The input of a softmax or a copy.
 *
 * @param rows the extent of the first axis
 * @param columns that of the last
 * @param transposed whether the first axis is the contiguous one
 */
record Matrix(int rows, int columns, boolean transposed) {
  static Matrix take(Words words) {
    int[] sizes = words.numbers("#x#");
    return new Matrix(sizes[0], sizes[1], words.has("transposed"));
  }

  Tensor random(Trial trial, DataType type) {
    return transposed
        ? trial.random(type, columns, rows).transpose(0, 1)
        : trial.random(type, rows, columns);
  }
}
