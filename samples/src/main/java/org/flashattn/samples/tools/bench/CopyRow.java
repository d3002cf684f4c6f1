package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** Copies a matrix on the CPU. Its work is the bytes read and written. */
final class CopyRow {
  private CopyRow() {}

  static Row.Setup setup(Words words) {
    DataType type = words.type();
    Matrix matrix = Matrix.take(words);
    return trial -> {
      Tensor from = matrix.random(trial, type);
      Tensor to = trial.stream().tensor(type, from.shape()).copyFrom(from);
      long last = matrix.rows() - 1L;
      if (!Arrays.equals(from.select(0, last).toFloatArray(), to.select(0, last).toFloatArray())) {
        throw new IllegalStateException("the last row differs from its source");
      }
      Work work = Work.bytes(2 * from.elements() * type.bits() / Byte.SIZE);
      return trial.cpuTimer(() -> to.copyFrom(from), work);
    };
  }
}
