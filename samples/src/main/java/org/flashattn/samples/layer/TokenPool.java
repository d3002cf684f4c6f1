package org.flashattn.samples.layer;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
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
  private final Part values;

  /** Makes the tokens for caches of so many slots. */
  TokenPool(DeviceStream stream, LayerShape shape, DataType type, int slots, RandomPool numbers) {
    this.stream = stream;
    runStarts = new SplittableRandom(1).ints((slots + RUN - 1) / RUN, 0, TOKENS - RUN).toArray();
    Tensor drawn = stream.tensor(DataType.FP32, 2, 1, TOKENS, shape.keyHeads(), shape.headSize());
    numbers.fill(drawn);
    Tensor newKeys = drawn.select(0, 0);
    Tensor newValues = drawn.select(0, 1);
    keys = new Part(type, newKeys);
    values = new Part(type, newValues);
    Tensor empty = stream.tensor(DataType.INT32, 1).copyFrom(new int[1]);
    AppendInputs inputs = AppendInputs.of(newKeys, newValues, keys.stored, values.stored, empty);
    if (keys.quantization != null) {
      inputs = inputs.keyQuantization(keys.quantization).valueQuantization(values.quantization);
    }
    Append.plain().run(stream, inputs);
  }

  /** Allocates and fills a cache, and returns the inputs that attend to it. */
  AttentionInputs newCache(Tensor q, int pages, int pageSize) {
    AttentionInputs inputs =
        AttentionInputs.of(q, keys.newCache(pages, pageSize), values.newCache(pages, pageSize));
    return keys.quantization == null
        ? inputs
        : inputs.keyQuantization(keys.quantization).valueQuantization(values.quantization);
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

  private static float fromE4m3(byte code) {
    int exponent = (code >> 3) & 15;
    int significand = (code & 7) + (exponent == 0 ? 0 : 8);
    return Math.copySign(Math.scalb((float) significand, Math.max(exponent, 1) - 10), code);
  }

  /** The keys or the values. */
  private final class Part {
    private final Tensor stored;

    /** Null if the type is not quantised. */
    private final Quantization quantization;

    Part(DataType type, Tensor samples) {
      long heads = samples.size(2);
      long row = samples.size(3) / (type == DataType.UINT4X2 ? 2 : 1);
      stored = stream.tensor(type, 1, TOKENS, heads, row);
      quantization =
          switch (type) {
            case FP32, FP16, BF16 -> null;
            case UINT8, UINT4X2 -> Quantization.calibrate(stream, type, samples);
            case E4M3 -> {
              float[] scales = new float[(int) heads];
              Arrays.fill(scales, E4M3_SCALE);
              yield Quantization.of(stream.tensor(DataType.FP32, 1, 1, heads, 1).copyFrom(scales));
            }
            default ->
                throw new IllegalArgumentException(
                    "the cache's type is " + type + "; expected a float, UINT8, UINT4X2 or E4M3");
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
      if (quantization == null) {
        return rows.toFloatArray();
      }
      float[] numbers = codes(rows);
      float[] scales = quantization.scale().select(2, head).toFloatArray();
      float[] zeros =
          quantization.zero().map(zero -> zero.select(2, head).toFloatArray()).orElse(new float[1]);
      for (int i = 0; i < numbers.length; i++) {
        numbers[i] = (numbers[i] - zeros[i % zeros.length]) * scales[i % scales.length];
      }
      return numbers;
    }

    private float[] codes(Tensor rows) {
      ByteBuffer bytes = ByteBuffer.allocate((int) rows.elements()).order(ByteOrder.LITTLE_ENDIAN);
      rows.copyTo(bytes);
      float[] codes = new float[bytes.capacity() * (rows.type() == DataType.UINT4X2 ? 2 : 1)];
      for (int i = 0; i < codes.length; i++) {
        codes[i] =
            switch (rows.type()) {
              case UINT4X2 -> (float) ((bytes.get(i / 2) >> (4 * (i % 2))) & 15);
              case UINT8 -> (float) Byte.toUnsignedInt(bytes.get(i));
              default -> fromE4m3(bytes.get(i));
            };
      }
      return codes;
    }
  }
}
