package org.flashattn.distributed;

import static org.flashattn.DataType.FP32;
import static org.flashattn.distributed.Span.TOKEN_AXIS;

import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;

/**
 * A shard's result over the keys so far, in fp32. A merge takes its parts from one tensor, so a few
 * further tokens follow the shard's, and a block's result passes through them.
 */
final class RunningResult {
  private static final int TOKENS_PER_SPARE = 16;

  private final DeviceStream stream;
  private final Span spare;
  private final Outputs all;

  RunningResult(Scratch scratch, long... outputShape) {
    stream = scratch.stream();
    long tokens = outputShape[TOKEN_AXIS];
    spare = new Span(tokens, tokens + tokens / TOKENS_PER_SPARE + 1);
    long[] shape = outputShape.clone();
    shape[TOKEN_AXIS] = spare.to();
    all = Outputs.temporary(scratch, FP32, shape);
  }

  Outputs of(Span rows) {
    return all.map(rows::of);
  }

  /** Adds further keys to some rows, whose result over those is {@code partial}. */
  void merge(Span rows, Outputs partial) {
    for (long from = rows.from(); from < rows.to(); from += spare.length()) {
      Span some = new Span(from, from + spare.length()).within(rows);
      Outputs pair = all.map(tensor -> withSpare(tensor, some));
      pair.part(1).copyFrom(partial.map(some.shift(-rows.from())::of));
      Softmax.merge(stream, pair.asResult(), pair.part(0).asResult());
    }
  }

  /** Stacks some rows and as many of the spare ones. */
  private Tensor withSpare(Tensor tensor, Span rows) {
    Tensor own = rows.of(tensor);
    long[] strides = own.strides();
    long distance = (spare.from() - rows.from()) * strides[TOKEN_AXIS];
    return own.strided(Outputs.stacked(2, own.shape()), Outputs.stacked(distance, strides));
  }
}
