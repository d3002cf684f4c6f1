package org.flashattn.samples.examples;

import static org.flashattn.DataType.FP32;
import static org.flashattn.samples.examples.LatentModel.COMPRESSED;
import static org.flashattn.samples.examples.LatentModel.PLAIN;
import static org.flashattn.samples.examples.LatentModel.ROTARY;

import java.nio.FloatBuffer;
import java.util.Arrays;
import java.util.List;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;

/**
 * Multi-head latent attention in its absorbed form, as DeepSeek's models are served.
 *
 * <p>With c for a compressed token, q . (K c) is (K' q) . c, and a weighted sum of V c is V times
 * that of c. So K moves into the query and V behind attention, and all heads read one cached row:
 * c, and then the rotary key.
 */
public final class Latent {
  private static final int PAGE_SIZE = 64;

  /** Takes six standard deviations to the largest e4m3 number. */
  private static final float E4M3_SCALE = 6f / 448;

  /** The scale is the ordinary form's. The default would follow the 576 channels. */
  private static final Attention ATTENTION =
      Attention.causal().scale(1 / Math.sqrt(PLAIN + ROTARY));

  private final DeviceStream stream;
  private final LatentModel model;
  private final DataType type;
  private final Append append;
  private final KvCache.Batch batch;
  private final KvCache.Sequence sequence;

  /** Runs a prompt of 120 tokens and eight decoding steps on the best device. */
  public static void main(String[] args) {
    try (DeviceStream stream = Device.best().newStream()) {
      Latent layer = new Latent(stream, new LatentModel(128, 16), DataType.BF16, DataType.MLA656);
      layer.step(120);
      for (int token = 120; token < 128; token++) {
        System.out.println("Token " + token + " starts with " + layer.step(1)[0]);
      }
    }
  }

  /** Starts with an empty cache, which lasts as long as the stream. */
  public Latent(DeviceStream stream, LatentModel model, DataType type, DataType cacheType) {
    this.stream = stream;
    this.model = model;
    this.type = type;
    RotaryTables tables = RotaryTables.of(stream, model.tokens, ROTARY / 2);
    append = Append.rotary(Rotary.interleaved(tables.cos(), tables.sin()).start(COMPRESSED));
    KvCacheBuilder builder =
        KvCache.builder(stream)
            .layers(1)
            .heads(1)
            .headSize(COMPRESSED + ROTARY)
            .latent(COMPRESSED)
            .type(cacheType)
            .pageSize(PAGE_SIZE)
            .pages((model.tokens + PAGE_SIZE - 1) / PAGE_SIZE);
    if (cacheType == DataType.E4M3) {
      Tensor scale = stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {E4M3_SCALE});
      builder.quantization(0, Quantization.of(scale));
    }
    KvCache cache = builder.build();
    batch = cache.newBatch(1, model.tokens, model.tokens);
    sequence = cache.add();
  }

  /** Appends the next tokens to the cache, and returns their output, [count, heads, 128]. */
  public float[] step(int count) {
    FloatBuffer rows = FloatBuffer.allocate(count * (COMPRESSED + ROTARY));
    FloatBuffer absorbed = FloatBuffer.allocate(count * model.heads * COMPRESSED);
    FloatBuffer rotary = FloatBuffer.allocate(count * model.heads * ROTARY);
    int first = sequence.length();
    for (int token = first; token < first + count; token++) {
      rows.put(model.compressed[token]).put(model.rotaryKeys[token]);
      for (int head = 0; head < model.heads; head++) {
        absorbed.put(
            LatentModel.transposeTimes(model.keyUp[head], model.plainQueries[token][head]));
        rotary.put(model.rotaryQueries[token][head]);
      }
    }

    batch.extend(List.of(sequence), count);
    try (Tensor newKeys = stream.tensor(type, count, 1, COMPRESSED + ROTARY);
        Tensor q = stream.tensor(type, count, model.heads, COMPRESSED);
        Tensor qRotary = stream.tensor(type, count, model.heads, ROTARY)) {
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
      output.put(LatentModel.times(model.valueUp[row % model.heads], sum));
    }
    return output.array();
  }
}
