package org.flashattn.samples.check;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.flashattn.Tensor;
import org.flashattn.samples.examples.BatchingModel;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.NumberFormat;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;

/** Works out what the {@code batching} example should give, from a copy of its model's table. */
public final class BatchingCheck {
  private final BatchingModel model;
  private final Rows table;
  private final SplittableRandom random = new SplittableRandom(2);

  /** Reads the model's table. */
  public BatchingCheck(BatchingModel model) {
    this.model = model;
    table = Rows.packed(model.table().toFloatArray(), model.headSize());
  }

  /** Checks one layer, token and head of what a listener is given, as {@link Tolerance#check}. */
  public double errorOfRandomRow(int[] tokens, Tensor outputs) {
    int layer = random.nextInt(model.layers());
    int head = random.nextInt(model.queryHeads());
    int row = random.nextInt((int) outputs.size(1));
    int position = tokens.length - (int) outputs.size(1) + row;
    int keyHead = model.queryHeads() + head / (model.queryHeads() / model.keyHeads());
    Rows keys = rotated(head(tokens, layer, keyHead));
    Rows values = head(tokens, layer, keyHead + model.keyHeads());
    double[] q = rotated(head(tokens, layer, head)).get(position);
    return Tolerance.check(
        "position " + position + " in layer " + layer + ", head " + head,
        outputs.select(0, layer).select(0, row).select(0, head),
        new Query(q, keys, KeyRange.all(position + 1)).attend().output(values).value());
  }

  private Rows head(int[] tokens, int layer, int head) {
    int heads = (int) model.table().size(1);
    return Rows.computed(table.channels(), at -> table.get((tokens[at] + layer) * heads + head));
  }

  /** Append rounds a rotated query or key to bf16 when it stores it. */
  private static Rows rotated(Rows rows) {
    return Rows.computed(
        rows.channels(),
        position ->
            Arrays.stream(Rotation.halves(rows.get(position), position))
                .map(x -> NumberFormat.BF16.round((float) x))
                .toArray());
  }
}
