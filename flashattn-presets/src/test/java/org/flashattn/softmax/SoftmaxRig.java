package org.flashattn.softmax;

import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.RowOutputs.input;
import static org.flashattn.fixtures.RowOutputs.withColumns;

import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.RowOutputs;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.RowSoftmax;

/** Runs a softmax, or extends one, and checks every number against fp64. */
final class SoftmaxRig {
  private final Scores scores;
  private Arrangement from = PACKED;
  private Arrangement to = PACKED;
  private boolean inPlace;
  private boolean extending;
  private int old;
  private boolean infiniteOldRows;

  SoftmaxRig(Scores scores) {
    this.scores = scores;
  }

  SoftmaxRig arranged(Arrangement inputs, Arrangement outputs) {
    from = inputs;
    to = outputs;
    return this;
  }

  SoftmaxRig inPlace(boolean inPlace) {
    this.inPlace = inPlace;
    return this;
  }

  /** Every third of the old rows has seen nothing, and holds NaN. */
  SoftmaxRig extending(int oldColumns) {
    extending = true;
    old = oldColumns;
    return this;
  }

  /** Another third has met an infinite sink. */
  SoftmaxRig infiniteOldRows() {
    infiniteOldRows = true;
    return this;
  }

  void check(Target target) {
    float[] oldLse = Scores.normal(1, scores.rows(), 3, FP32);
    float[] oldProbs = Scores.normal(2, scores.rows() * old, 0.125f, scores.type);
    for (int row = 0; row < oldLse.length; row++) {
      boolean empty = !extending || row % 3 == 2;
      oldLse[row] = infiniteOldRows && row % 3 == 1 ? Float.POSITIVE_INFINITY : oldLse[row];
      oldLse[row] = empty ? Float.NEGATIVE_INFINITY : oldLse[row];
      for (int i = row * old; i < (row + 1) * old; i++) {
        oldProbs[i] = empty ? Float.NaN : Math.abs(oldProbs[i]);
      }
    }
    try (DeviceStream stream = target.open()) {
      RowOutputs outputs =
          new RowOutputs(stream, scores.type, withColumns(scores.shape, old + scores.columns), to);
      PreparedCall call = prepare(stream, oldProbs, oldLse, outputs);
      call.run();
      String context =
          "%s after %s old columns, %s to %s, by %s"
              .formatted(scores, old, inPlace ? "in place" : from, to, call.plan().kernel());
      outputs.read(context);
      for (int row = 0; row < oldLse.length; row++) {
        RowSoftmax fresh = RowSoftmax.of(scores.logits(row, old), oldLse[row]);
        double[] expected = new double[old + scores.columns];
        for (int c = 0; c < old && oldLse[row] != Float.NEGATIVE_INFINITY; c++) {
          expected[c] = oldProbs[row * old + c] * fresh.sinkProbability();
        }
        System.arraycopy(fresh.probabilities(), 0, expected, old, scores.columns);
        outputs.expect(row, expected, expected, 1, fresh.lse());
      }
      outputs.requireRight(context);
    }
  }

  private PreparedCall prepare(
      DeviceStream stream, float[] oldProbs, float[] oldLse, RowOutputs outputs) {
    Tensor probs = outputs.numbers();
    SoftmaxResult into = SoftmaxResult.of(probs, outputs.lse());
    Tensor fresh = place(stream, probs.slice(-1, old, probs.size(-1)), scores.withNanHidden(old));
    if (!extending) {
      return scores.options().prepare(stream, fresh, into);
    }
    Tensor lse =
        inPlace
            ? outputs.lse().copyFrom(oldLse)
            : input(stream, FP32, withColumns(scores.shape, 1), from, oldLse).select(-1, 0);
    SoftmaxResult before = SoftmaxResult.of(place(stream, probs.slice(-1, 0, old), oldProbs), lse);
    return scores.options().prepareExtend(stream, before, fresh, into);
  }

  private Tensor place(DeviceStream stream, Tensor output, float[] values) {
    return inPlace
        ? output.copyFrom(values)
        : input(stream, scores.type, output.shape(), from, values);
  }
}
