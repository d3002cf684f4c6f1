package org.flashattn.distributed;

import java.util.Arrays;
import java.util.function.UnaryOperator;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** An output and its lse, or their gradients. Only a gradient's lse may be null. */
record Outputs(Tensor out, Tensor lse) {
  static Outputs of(AttentionResult result) {
    try {
      return new Outputs(result.output(), result.lse());
    } catch (IllegalStateException absent) {
      return new Outputs(result.output(), null);
    }
  }

  static Outputs temporary(Scratch scratch, DataType type, long... shape) {
    return new Outputs(scratch.tensor(type, shape), scratch.tensor(DataType.FP32, lseShape(shape)));
  }

  static Outputs result(Scratch scratch, DataType type, long... shape) {
    return new Outputs(scratch.result(type, shape), scratch.result(DataType.FP32, lseShape(shape)));
  }

  static long[] shapeFor(Tensor q, long valueSize) {
    long[] shape = q.shape();
    shape[shape.length - 1] = valueSize;
    return shape;
  }

  static long[] lseShape(long... outputShape) {
    return Arrays.copyOf(outputShape, outputShape.length - 1);
  }

  /** A shape with a further axis in front. */
  static long[] stacked(long parts, long... shape) {
    long[] longer = new long[shape.length + 1];
    longer[0] = parts;
    System.arraycopy(shape, 0, longer, 1, shape.length);
    return longer;
  }

  Outputs map(UnaryOperator<Tensor> view) {
    return new Outputs(view.apply(out), lse == null ? null : view.apply(lse));
  }

  /** One of some that are stacked. */
  Outputs part(int index) {
    return map(tensor -> tensor.select(0, index));
  }

  Outputs copyFrom(Outputs source) {
    out.copyFrom(source.out);
    lse.copyFrom(source.lse);
    return this;
  }

  AttentionResult asResult() {
    return lse == null ? AttentionResult.of(out) : AttentionResult.of(out, lse);
  }
}
