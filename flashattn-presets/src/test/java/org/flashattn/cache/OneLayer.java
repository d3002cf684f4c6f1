package org.flashattn.cache;

import static org.flashattn.DataType.BF16;

import java.util.Arrays;
import java.util.List;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.Tensor;

/** A layer of a {@link KvCache} with one head, whose tokens have one number in every channel. */
record OneLayer(DeviceStream stream, KvCache.Batch batch, int layer, int size, boolean isLatent) {
  /** Appends the step's tokens, whose keys are their values. */
  void append(float... tokens) {
    append(rows(tokens), rows(tokens));
  }

  void append(Tensor keys, Tensor values) {
    Append.plain()
        .run(
            stream,
            isLatent ? batch.appendInputs(layer, keys) : batch.appendInputs(layer, keys, values));
  }

  /** The first channel of causal attention by the step's queries of zeros: the values' means. */
  float[] means(int queries) {
    Tensor out = Attention.causal().forward(stream, inputs(queries)).output();
    return out.select(2, 0).toFloatArray();
  }

  AttentionInputs inputs(int queries) {
    return batch.attentionInputs(layer, rows(new float[queries]));
  }

  /** Starts a step with one sequence. */
  OneLayer extend(Sequence sequence, int tokens) {
    batch.extend(List.of(sequence), tokens);
    return this;
  }

  OneLayer layer(int other) {
    return new OneLayer(stream, batch, other, size, isLatent);
  }

  Tensor rows(float... tokens) {
    Tensor column = stream.tensor(BF16, tokens.length, 1, 1).copyFrom(tokens);
    return stream
        .tensor(BF16, tokens.length, 1, size)
        .copyFrom(column.broadcast(tokens.length, 1, size));
  }

  static float[] repeated(float value, int count) {
    float[] values = new float[count];
    Arrays.fill(values, value);
    return values;
  }
}
