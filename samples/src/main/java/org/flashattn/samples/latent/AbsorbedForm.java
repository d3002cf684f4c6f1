package org.flashattn.samples.latent;

import static org.flashattn.DataType.FP32;
import static org.flashattn.samples.latent.Matrices.COMPRESSED;
import static org.flashattn.samples.latent.Matrices.PLAIN;
import static org.flashattn.samples.latent.Matrices.ROTARY;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.function.DoubleUnaryOperator;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;

/**
 * The layer as it is served. With c for a compressed token, q . (K c) is (K' q) . c, and a weighted
 * sum of V c is V times that of c. So K moves into the query and V behind attention, and all heads
 * read one cached row: c, and then the rotary key.
 */
final class AbsorbedForm {
  private static final int PAGE_SIZE = 64;

  /** Takes six standard deviations to the largest e4m3 number. */
  private static final float E4M3_SCALE = 6f / 448;

  /** The scale is the ordinary form's. The default would follow the 576 channels. */
  private static final Attention ATTENTION =
      Attention.causal().scale(1 / Math.sqrt(PLAIN + ROTARY));

  private final DeviceStream stream;
  private final Matrices layer;
  private final DataType type;
  private final Append append;
  private final KvCache.Batch batch;
  private final KvCache.Sequence sequence;

  /** Starts with an empty cache, which lasts as long as the stream. */
  AbsorbedForm(DeviceStream stream, Matrices layer, DataType type, DataType cacheType) {
    this.stream = stream;
    this.layer = layer;
    this.type = type;
    append =
        Append.rotary(Rotary.interleaved(table(Math::cos), table(Math::sin)).start(COMPRESSED));
    KvCacheBuilder builder =
        KvCache.builder(stream)
            .layers(1)
            .heads(1)
            .headSize(COMPRESSED + ROTARY)
            .latent(COMPRESSED)
            .type(cacheType)
            .pageSize(PAGE_SIZE)
            .pages((layer.tokens + PAGE_SIZE - 1) / PAGE_SIZE);
    if (cacheType == DataType.E4M3) {
      Tensor scale = stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {E4M3_SCALE});
      builder.quantization(0, Quantization.of(scale));
    }
    KvCache cache = builder.build();
    batch = cache.newBatch(1, layer.tokens, layer.tokens);
    sequence = cache.add();
  }

  /** Appends the next tokens to the cache, and returns their output, [count, heads, 128]. */
  float[] step(int count) {
    FloatBuffer rows = FloatBuffer.allocate(count * (COMPRESSED + ROTARY));
    FloatBuffer absorbed = FloatBuffer.allocate(count * layer.heads * COMPRESSED);
    FloatBuffer rotary = FloatBuffer.allocate(count * layer.heads * ROTARY);
    int first = sequence.length();
    for (int token = first; token < first + count; token++) {
      rows.put(layer.compressed[token]).put(layer.rotaryKeys[token]);
      for (int head = 0; head < layer.heads; head++) {
        absorbed.put(Matrices.transposeTimes(layer.keyUp[head], layer.plainQueries[token][head]));
        rotary.put(layer.rotaryQueries[token][head]);
      }
    }

    batch.extend(List.of(sequence), count);
    try (Tensor newKeys = stream.tensor(type, count, 1, COMPRESSED + ROTARY);
        Tensor q = stream.tensor(type, count, layer.heads, COMPRESSED);
        Tensor qRotary = stream.tensor(type, count, layer.heads, ROTARY)) {
      newKeys.copyFrom(rows.array());
      q.copyFrom(absorbed.array());
      qRotary.copyFrom(rotary.array());
      append.run(stream, batch.appendInputs(0, newKeys).rotaryQueries(qRotary));
      try (AttentionResult result =
          ATTENTION.forward(stream, batch.attentionInputs(0, q).rotaryQueries(qRotary))) {
        return expand(result.output().toFloatArray());
      }
    }
  }

  /** Turns each head's weighted sum of compressed tokens into that of its values. */
  private float[] expand(float[] sums) {
    int rows = sums.length / COMPRESSED;
    FloatBuffer output = FloatBuffer.allocate(rows * PLAIN);
    for (int row = 0; row < rows; row++) {
      float[] sum = Arrays.copyOfRange(sums, row * COMPRESSED, (row + 1) * COMPRESSED);
      output.put(Matrices.times(layer.valueUp[row % layer.heads], sum));
    }
    return output.array();
  }

  private Tensor table(DoubleUnaryOperator function) {
    int pairs = ROTARY / 2;
    float[] entries = new float[layer.tokens * pairs];
    for (int i = 0; i < entries.length; i++) {
      entries[i] = (float) function.applyAsDouble(Matrices.angle(i / pairs, i % pairs));
    }
    return stream.tensor(FP32, layer.tokens, pairs).copyFrom(entries);
  }
}
