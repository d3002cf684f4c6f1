package org.flashattn.samples.tools.bench;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.Collections;
import java.util.Iterator;
import java.util.List;
import java.util.Random;
import java.util.SplittableRandom;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.samples.check.KeyStore;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.Mla656;
import org.flashattn.testkit.NumberFormat;
import org.flashattn.testkit.Rows;

/**
 * Random normal keys and values in a cache's type. Only a small pool of tokens is drawn and
 * quantised. A cache is filled with runs of those by copies on the device, and so the host knows
 * what each slot stands for without reading it back.
 */
final class RandomCache implements KeyStore {
  private static final int POOL_TOKENS = 2048;
  private static final int RUN = POOL_TOKENS / 2;

  /** Takes six standard deviations to the largest e4m3 number. */
  private static final float E4M3_SCALE = 6 / NumberFormat.E4M3.highest();

  final Shape shape;
  final DataType type;
  final int valueSize;

  private final DeviceStream stream;
  private final int pageSize;

  private final int pageCount;

  /** The rows of the page table. Without a page table, a sequence is one page. */
  private final int[] pages;

  private final UnaryOperator<AttentionInputs> addPageTable;
  private final int[] runStarts;
  private final Pool keys;

  /** The keys again, in a latent cache. */
  private final Pool values;

  /** Deals pages of that size at random, or with a size of 0 keeps each sequence together. */
  static RandomCache of(Trial trial, Shape shape, DataType type, int pageSize) {
    return sharing(trial, shape, type, pageSize, 0);
  }

  /** As {@link #of}, with so many first pages the same in every sequence. */
  static RandomCache sharing(Trial trial, Shape shape, DataType type, int pageSize, int pages) {
    return new RandomCache(
        trial, shape, type, pageSize, pages, shape.headSize(), /* latent= */ false);
  }

  /** As {@link #of}, for keys whose first channels are also their values. */
  static RandomCache latent(Trial trial, Shape shape, DataType type, int pageSize, int valueSize) {
    return new RandomCache(trial, shape, type, pageSize, 0, valueSize, /* latent= */ true);
  }

  private RandomCache(
      Trial trial,
      Shape shape,
      DataType type,
      int pageSize,
      int sharedPages,
      int valueSize,
      boolean latent) {
    if (shape.isRagged() && pageSize == 0) {
      throw new IllegalArgumentException(
          "a cache without pages has " + shape.lengths() + " keys; expected equal lengths");
    }
    stream = trial.stream();
    this.shape = shape;
    this.type = type;
    this.valueSize = valueSize;
    this.pageSize = pageSize > 0 ? pageSize : shape.length();
    int[] counts = shape.lengths().stream().mapToInt(n -> (n - 1) / this.pageSize + 1).toArray();
    pageCount = Arrays.stream(counts).sum() - (counts.length - 1) * sharedPages;
    List<Integer> order = new ArrayList<>(IntStream.range(0, pageCount).boxed().toList());
    if (pageSize > 0) {
      Collections.shuffle(order, new Random(1));
    }
    pages = deal(order.iterator(), counts, sharedPages);
    if (pageSize > 0) {
      Tensor table =
          stream
              .tensor(DataType.INT32, counts.length, pages.length / counts.length)
              .copyFrom(pages);
      Tensor lengths = stream.tensor(DataType.INT32, shape.batch()).copyFrom(ints(shape.lengths()));
      addPageTable = inputs -> inputs.pageTable(table).keyLengths(lengths);
    } else {
      addPageTable = inputs -> inputs;
    }
    int runs = (pageCount * this.pageSize + RUN - 1) / RUN;
    runStarts = new SplittableRandom(1).ints(runs, 0, POOL_TOKENS - RUN).toArray();

    Tensor drawn =
        trial.random(DataType.FP32, 2, 1, POOL_TOKENS, shape.keyHeads(), shape.headSize());
    Tensor newKeys = drawn.select(0, 0);
    Tensor newValues = drawn.select(0, 1);
    keys = new Pool(newKeys);
    values = latent ? keys : new Pool(newValues);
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

  /** Allocates and fills the cache, and returns the inputs that attend to it. */
  AttentionInputs newCopy(Tensor q) {
    boolean latent = values == keys;
    AttentionInputs inputs =
        latent
            ? AttentionInputs.latent(q, keys.newCopy(), valueSize)
            : AttentionInputs.of(q, keys.newCopy(), values.newCopy());
    if (keys.quantization != null) {
      inputs = inputs.keyQuantization(keys.quantization);
      inputs = latent ? inputs : inputs.valueQuantization(values.quantization);
    }
    return addPageTable.apply(inputs);
  }

  @Override
  public Rows keys(int sequence, int keyHead, BitSet wanted) {
    return keys.read(sequence, keyHead, shape.headSize());
  }

  @Override
  public Rows values(int sequence, int keyHead, BitSet wanted) {
    return values.read(sequence, keyHead, valueSize);
  }

  @Override
  public int pageSize() {
    return pageSize;
  }

  @Override
  public int slotOf(int sequence, int key) {
    return pages[pages.length / shape.batch() * sequence + key / pageSize] * pageSize
        + key % pageSize;
  }

  /** Returns a table in which each sequence has its count of pages, and then -1. */
  private static int[] deal(Iterator<Integer> free, int[] counts, int sharedPages) {
    int width = Arrays.stream(counts).max().orElseThrow();
    int[] table = new int[counts.length * width];
    for (int at = 0; at < table.length; at++) {
      if (at >= width && at % width < sharedPages) {
        table[at] = table[at - width];
      } else {
        table[at] = at % width < counts[at / width] ? free.next() : -1;
      }
    }
    return table;
  }

  private int tokenAt(int slot) {
    return runStarts[slot / RUN] + slot % RUN;
  }

  private static int[] ints(List<Integer> values) {
    return values.stream().mapToInt(Integer::intValue).toArray();
  }

  /** The pool's keys, or its values. */
  private final class Pool {
    private final Tensor stored;

    /** Null if the type needs none. */
    private final Quantization quantization;

    Pool(Tensor samples) {
      int heads = shape.keyHeads();
      int elements = Shape.rowBytes(type, shape.headSize()) * Byte.SIZE / type.bits();
      stored = stream.tensor(type, 1, POOL_TOKENS, heads, elements);
      quantization =
          switch (type) {
            case UINT8, UINT4X2 -> Quantization.calibrate(stream, type, samples);
            case E4M3 -> {
              float[] scales = new float[heads];
              Arrays.fill(scales, E4M3_SCALE);
              yield Quantization.of(stream.tensor(DataType.FP32, 1, 1, heads, 1).copyFrom(scales));
            }
            default -> null;
          };
    }

    Tensor newCopy() {
      long slots = (long) pageCount * pageSize;
      Tensor cache = stream.tensor(type, 1, slots, stored.size(2), stored.size(3));
      for (int at = 0; at < slots; at += RUN) {
        long length = Math.min(RUN, slots - at);
        cache
            .slice(1, at, at + length)
            .copyFrom(stored.slice(1, tokenAt(at), tokenAt(at) + length));
      }
      return cache.reshape(pageCount, pageSize, stored.size(2), stored.size(3));
    }

    /** Decodes the stored bytes without the library's help. */
    Rows read(int sequence, int head, int channels) {
      byte[] bytes = new byte[POOL_TOKENS * Shape.rowBytes(type, shape.headSize())];
      stored.select(2, head).copyTo(ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN));
      float[] numbers =
          type == DataType.MLA656
              ? Mla656.decode(bytes)
              : NumberFormat.valueOf(type.name()).decode(bytes);
      if (quantization != null) {
        float[] scales = quantization.scale().select(2, head).toFloatArray();
        float[] zeros =
            quantization
                .zero()
                .map(zero -> zero.select(2, head).toFloatArray())
                .orElse(new float[1]);
        for (int i = 0; i < numbers.length; i++) {
          numbers[i] = (numbers[i] - zeros[i % zeros.length]) * scales[i % scales.length];
        }
      }
      return Rows.of(numbers, channels, key -> tokenAt(slotOf(sequence, key)) * shape.headSize());
    }
  }
}
