package org.flashattn.samples.layer;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;

/**
 * Random normal keys and values in a cache's type. A large cache is filled with runs of them by
 * copies on the device, and the host knows what each slot stands for without reading it back.
 */
final class TokenPool {
  private static final int TOKENS = 2048;
  private static final int RUN = TOKENS / 2;

  /** Takes six standard deviations to the largest e4m3 number. */
  private static final float E4M3_SCALE = 6f / 448;

  private final DeviceStream stream;
  private final int[] runStarts;
  private final Part keys;

  /** Null in a latent cache. */
  private final Part values;

  private TokenPool(
      DeviceStream stream,
      LayerShape shape,
      DataType type,
      int slots,
      RandomPool numbers,
      boolean latent) {
    this.stream = stream;
    runStarts = new SplittableRandom(1).ints((slots + RUN - 1) / RUN, 0, TOKENS - RUN).toArray();
    Tensor drawn = stream.tensor(DataType.FP32, 2, 1, TOKENS, shape.keyHeads(), shape.headSize());
    numbers.fill(drawn);
    Tensor newKeys = drawn.select(0, 0);
    Tensor newValues = drawn.select(0, 1);
    keys = new Part(type, newKeys);
    values = latent ? null : new Part(type, newValues);
    Tensor empty = stream.tensor(DataType.INT32, 1).copyFrom(new int[1]);
    AppendInputs inputs =
        latent
            ? AppendInputs.latent(newKeys, keys.stored, empty)
            : AppendInputs.of(newKeys, newValues, keys.stored, values.stored, empty);
    if (keys.quantization != null) {
      inputs = inputs.keyQuantization(keys.quantization);
      inputs = latent ? inputs : inputs.valueQuantization(values.quantization);
    }
    Append.plain().run(stream, inputs);
  }

  /** Makes the tokens for caches of so many slots. */
  static TokenPool withValues(
      DeviceStream stream, LayerShape shape, DataType type, int slots, RandomPool numbers) {
    return new TokenPool(stream, shape, type, slots, numbers, /* latent= */ false);
  }

  /** As {@link #withValues}, for caches of keys alone. */
  static TokenPool latent(
      DeviceStream stream, LayerShape shape, DataType type, int slots, RandomPool numbers) {
    return new TokenPool(stream, shape, type, slots, numbers, /* latent= */ true);
  }

  /** Allocates and fills a cache, and returns the inputs that attend to it. */
  AttentionInputs newCache(Tensor q, int pages, int pageSize) {
    Tensor k = keys.newCache(pages, pageSize);
    AttentionInputs inputs =
        values == null
            ? AttentionInputs.latent(q, k, LatentShape.VALUE_SIZE)
            : AttentionInputs.of(q, k, values.newCache(pages, pageSize));
    if (keys.quantization != null) {
      inputs = inputs.keyQuantization(keys.quantization);
      inputs = values == null ? inputs : inputs.valueQuantization(values.quantization);
    }
    return inputs;
  }

  /** Returns the token that a cache's slot holds. */
  int tokenAt(int slot) {
    return runStarts[slot / RUN] + slot % RUN;
  }

  /** Returns the numbers that one head's keys stand for, token after token. */
  float[] keys(int head) {
    return keys.read(head);
  }

  /** As {@link #keys}, for the values. */
  float[] values(int head) {
    return values.read(head);
  }

  /** The keys or the values. */
  private final class Part {
    private final Tensor stored;

    /** Null if the type needs none. */
    private final Quantization quantization;

    Part(DataType type, Tensor samples) {
      long heads = samples.size(2);
      long row = Codes.elements(type, samples.size(3));
      stored = stream.tensor(type, 1, TOKENS, heads, row);
      quantization =
          switch (type) {
            case FP32, FP16, BF16, MLA656 -> null;
            case UINT8, UINT4X2 -> Quantization.calibrate(stream, type, samples);
            case E4M3 -> {
              float[] scales = new float[(int) heads];
              Arrays.fill(scales, E4M3_SCALE);
              yield Quantization.of(stream.tensor(DataType.FP32, 1, 1, heads, 1).copyFrom(scales));
            }
            default ->
                throw new IllegalArgumentException(
                    "the cache's type is "
                        + type
                        + "; expected a float, UINT8, UINT4X2, E4M3 or MLA656");
          };
    }

    Tensor newCache(int pages, int pageSize) {
      long slots = (long) pages * pageSize;
      Tensor cache = stream.tensor(stored.type(), 1, slots, stored.size(2), stored.size(3));
      for (int at = 0; at < slots; at += RUN) {
        long length = Math.min(RUN, slots - at);
        cache
            .slice(1, at, at + length)
            .copyFrom(stored.slice(1, tokenAt(at), tokenAt(at) + length));
      }
      return cache.reshape(pages, pageSize, stored.size(2), stored.size(3));
    }

    float[] read(int head) {
      Tensor rows = stored.select(2, head);
      float[] numbers = Codes.read(rows);
      if (quantization == null) {
        return numbers;
      }
      float[] scales = quantization.scale().select(2, head).toFloatArray();
      float[] zeros =
          quantization.zero().map(zero -> zero.select(2, head).toFloatArray()).orElse(new float[1]);
      for (int i = 0; i < numbers.length; i++) {
        numbers[i] = (numbers[i] - zeros[i % zeros.length]) * scales[i % scales.length];
      }
      return numbers;
    }
  }
}
