package org.flashattn.samples.layer;

import static org.flashattn.DataType.BF16;
import static org.flashattn.samples.layer.LatentShape.HEAD_SIZE;
import static org.flashattn.samples.layer.LatentShape.VALUE_SIZE;

import java.util.Optional;
import java.util.SplittableRandom;
import java.util.function.IntBinaryOperator;
import java.util.stream.IntStream;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/** Random normal bf16 queries and a latent cache, in which they see all keys or listed ones. */
public final class LatentLayer {
  private static final int PAGE_SIZE = 64;

  private final DeviceStream stream;
  private final LatentShape shape;
  private final Tensor q;
  private final Tensor out;
  private final TokenPool tokens;
  private final AttentionInputs inputs;

  /** Null if each sequence's keys lie together. */
  private final ShuffledPages pages;

  /** A prepared call, and the check of what it wrote. */
  public static final class Call {
    private final DeviceStream stream;
    private final PreparedCall prepared;
    private final SampledCheck reference;

    private Call(DeviceStream stream, PreparedCall prepared, SampledCheck reference) {
      this.stream = stream;
      this.prepared = prepared;
      this.reference = reference;
    }

    /** Returns the call. */
    public PreparedCall prepared() {
      return prepared;
    }

    /** As {@link Layer#check}. */
    public double check() {
      stream.synchronize();
      return reference.largestError(Precision.EXACT);
    }
  }

  private LatentLayer(
      DeviceStream stream, LatentShape shape, DataType type, RandomPool numbers, boolean paged) {
    this.stream = stream;
    this.shape = shape;
    q = stream.tensor(BF16, shape.batch(), shape.queries(), shape.heads(), HEAD_SIZE);
    out = stream.tensor(BF16, shape.batch(), shape.queries(), shape.heads(), VALUE_SIZE);
    numbers.fill(q);
    LayerShape keys = sequences(shape.batch(), shape.length(), Mask.FULL);
    pages = paged ? new ShuffledPages(stream, keys, PAGE_SIZE) : null;
    int slots = paged ? pages.slots() : shape.batch() * shape.length();
    tokens = TokenPool.latent(stream, keys, type, slots, numbers);
    inputs = paged ? pages.newCache(q, tokens) : tokens.newCache(q, shape.batch(), shape.length());
  }

  /** Returns a layer whose cache, of the given type, is in shuffled pages of 64 tokens. */
  public static LatentLayer paged(
      DeviceStream stream, LatentShape shape, DataType type, RandomPool numbers) {
    return new LatentLayer(stream, shape, type, numbers, /* paged= */ true);
  }

  /** Returns a layer whose cache, of the given type, has no pages. */
  public static LatentLayer contiguous(
      DeviceStream stream, LatentShape shape, DataType type, RandomPool numbers) {
    return new LatentLayer(stream, shape, type, numbers, /* paged= */ false);
  }

  /** Prepares attention over all keys. Several queries are their sequence's last, and causal. */
  public Call overAllKeys() {
    Mask mask = shape.queries() > 1 ? Mask.CAUSAL : Mask.FULL;
    return prepare(sequences(shape.batch(), shape.length(), mask), inputs, this::slotOf);
  }

  /** Prepares attention over so many distinct keys for each query, drawn at random. */
  public Call overListedKeys(int count) {
    int lists = shape.batch() * shape.queries();
    int[] keys = draw(lists, count);
    IntBinaryOperator slotOfEntry =
        (list, entry) -> slotOf(list / shape.queries(), keys[list * count + entry]);
    int[] entries =
        pages == null
            ? keys
            : IntStream.range(0, keys.length)
                .map(i -> slotOfEntry.applyAsInt(i / count, i % count))
                .toArray();
    Tensor indices =
        stream.tensor(DataType.INT32, shape.batch(), shape.queries(), count).copyFrom(entries);
    // To the check, each query is a sequence of its own, whose keys are those of its list.
    return prepare(sequences(lists, count, Mask.FULL), inputs.indices(indices), slotOfEntry);
  }

  /** Each list is the start of a partial shuffle, which goes on from the one before. */
  private int[] draw(int lists, int count) {
    SplittableRandom random = new SplittableRandom(1);
    int[] deck = IntStream.range(0, shape.length()).toArray();
    int[] drawn = new int[lists * count];
    for (int list = 0; list < lists; list++) {
      for (int i = 0; i < count; i++) {
        int other = random.nextInt(i, deck.length);
        int key = deck[other];
        deck[other] = deck[i];
        deck[i] = key;
      }
      System.arraycopy(deck, 0, drawn, list * count, count);
    }
    return drawn;
  }

  private Call prepare(LayerShape seen, AttentionInputs given, IntBinaryOperator slots) {
    int batch = seen.lengths().size();
    long queries = (long) shape.batch() * shape.queries() / batch;
    float[] keys = tokens.keys(0);
    return new Call(
        stream,
        seen.mask().attention().prepare(stream, given, AttentionResult.of(out)),
        new SampledCheck(
            seen,
            Scoring.PLAIN,
            Optional.empty(),
            q.reshape(batch, queries, shape.heads(), HEAD_SIZE),
            out.reshape(batch, queries, shape.heads(), VALUE_SIZE),
            (sequence, head) ->
                new SampledCheck.Head(
                    keys, keys, key -> tokens.tokenAt(slots.applyAsInt(sequence, key)))));
  }

  private LayerShape sequences(int batch, int length, Mask mask) {
    return LayerShape.dense(batch, length, shape.heads(), 1, HEAD_SIZE, mask);
  }

  private int slotOf(int sequence, int key) {
    return pages == null ? sequence * shape.length() + key : pages.slotOf(sequence, key);
  }
}
