package org.flashattn.plans;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.util.Optional;
import java.util.function.BiFunction;
import java.util.function.UnaryOperator;
import java.util.stream.LongStream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;

/**
 * An attention call that is planned and never run, so that its tensors hold nothing. It starts as a
 * prompt in bf16 with heads of 128, and each method changes it.
 */
final class Sketch {
  static final int SEQUENCES = 2;
  static final int KEYS = 256;
  static final int HEADS = 4;

  /** Makes a [sequences or pages, tokens, heads, channels] tensor. */
  interface Maker {
    Tensor make(DeviceStream stream, DataType type, long[] shape);
  }

  private final DeviceStream stream;
  private Attention attention = Attention.full();
  private UnaryOperator<AttentionInputs> extras = inputs -> inputs;
  private Maker maker = DeviceStream::tensor;
  private DataType type = BF16;
  // These two are null where they are q's type.
  private DataType keyType;
  private DataType valueType;
  private int queries = KEYS;
  private int keyHeads = HEADS;
  private int headSize = 128;
  private int valueSize = 128;
  private int pageSize;
  private boolean latent;
  private boolean raggedQueries;
  private boolean raggedKeys;

  Sketch(DeviceStream stream) {
    this.stream = stream;
  }

  DeviceStream stream() {
    return stream;
  }

  Sketch type(DataType type) {
    this.type = type;
    return this;
  }

  Sketch cache(DataType type) {
    return cache(type, type);
  }

  Sketch cache(DataType keys, DataType values) {
    keyType = keys;
    valueType = values;
    return this;
  }

  Sketch sizes(int headSize, int valueSize) {
    this.headSize = headSize;
    this.valueSize = valueSize;
    return this;
  }

  Sketch keyHeads(int keyHeads) {
    this.keyHeads = keyHeads;
    return this;
  }

  Sketch latent(int headSize, int valueSize) {
    latent = true;
    return keyHeads(1).sizes(headSize, valueSize);
  }

  Sketch decoding() {
    queries = 1;
    return this;
  }

  Sketch drafts(int count) {
    queries = count;
    return options(it -> Attention.causal())
        .with(AttentionInputs::parents, INT32, SEQUENCES, count);
  }

  Sketch laidOut(Maker maker) {
    this.maker = maker;
    return this;
  }

  Sketch padded() {
    return with(AttentionInputs::keyLengths, INT32, SEQUENCES);
  }

  Sketch paddedQueries() {
    return with(AttentionInputs::queryLengths, INT32, SEQUENCES);
  }

  Sketch paged(int pageSize) {
    this.pageSize = pageSize;
    return padded().with(AttentionInputs::pageTable, INT32, SEQUENCES, KEYS / pageSize);
  }

  Sketch raggedQueries() {
    raggedQueries = true;
    return with(AttentionInputs::queryOffsets, INT32, SEQUENCES + 1);
  }

  Sketch ragged() {
    raggedKeys = true;
    return raggedQueries().with(AttentionInputs::keyOffsets, INT32, SEQUENCES + 1);
  }

  Sketch indices() {
    return with(AttentionInputs::indices, INT32, SEQUENCES, queries, 64);
  }

  Sketch blockMask() {
    return options(it -> it.blocks(128, 128)).with(AttentionInputs::blockMask, BOOL, 1, 1, 2, 2);
  }

  /** One block for each list. */
  Sketch blockLists(int blockQueries) {
    return options(it -> it.blocks(blockQueries, 64))
        .with(AttentionInputs::blockLists, INT32, SEQUENCES, HEADS, queries / blockQueries, 1);
  }

  Sketch options(UnaryOperator<Attention> change) {
    attention = change.apply(attention);
    return this;
  }

  /** Adds a new tensor to the inputs. */
  Sketch with(
      BiFunction<AttentionInputs, Tensor, AttentionInputs> option, DataType type, long... shape) {
    UnaryOperator<AttentionInputs> earlier = extras;
    extras = inputs -> option.apply(earlier.apply(inputs), stream.tensor(type, shape));
    return this;
  }

  AttentionInputs inputs() {
    Tensor q = maker.make(stream, type, queryShape(headSize));
    Tensor k = keysOrValues(keyType, headSize);
    if (latent) {
      AttentionInputs inputs = AttentionInputs.latent(q, k, valueSize);
      return extras.apply(scaleFor(k).map(inputs::keyQuantization).orElse(inputs));
    }
    Tensor v = keysOrValues(valueType, valueSize);
    AttentionInputs inputs = AttentionInputs.of(q, k, v);
    inputs = scaleFor(k).map(inputs::keyQuantization).orElse(inputs);
    return extras.apply(scaleFor(v).map(inputs::valueQuantization).orElse(inputs));
  }

  /** A cache of integers needs one. */
  private Optional<Quantization> scaleFor(Tensor cache) {
    if (CacheFormat.isQuantised(type) || !CacheFormat.holdsIntegers(cache.type())) {
      return Optional.empty();
    }
    long[] ones = LongStream.generate(() -> 1).limit(cache.rank()).toArray();
    return Optional.of(Quantization.of(stream.tensor(FP32, ones)));
  }

  Attention attention() {
    return attention;
  }

  boolean isPrompt() {
    return queries == KEYS;
  }

  /** Room for the output and the log-sum-exp. */
  AttentionResult result() {
    Tensor rows = stream.tensor(FP32, queryShape(1)).select(-1, 0);
    return AttentionResult.of(
        stream.tensor(CacheFormat.isQuantised(type) ? BF16 : type, queryShape(valueSize)), rows);
  }

  private long[] queryShape(int channels) {
    return raggedQueries
        ? new long[] {(long) SEQUENCES * queries, HEADS, channels}
        : new long[] {SEQUENCES, queries, HEADS, channels};
  }

  private Tensor keysOrValues(DataType given, int channels) {
    DataType stored = given == null ? type : given;
    long last = CacheFormat.elements(stored, channels);
    long tokens = (long) SEQUENCES * KEYS;
    long rows = pageSize > 0 ? pageSize : KEYS;
    return maker.make(
        stream,
        stored,
        raggedKeys
            ? new long[] {tokens, keyHeads, last}
            : new long[] {tokens / rows, rows, keyHeads, last});
  }
}
