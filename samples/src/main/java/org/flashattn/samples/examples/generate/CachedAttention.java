package org.flashattn.samples.examples.generate;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.OptionalInt;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.PreparedCall;
import org.flashattn.Rotary;
import org.flashattn.Tensor;

/**
 * Rotary embedding, the cache and attention: the library's part. It lasts as long as its stream.
 */
final class CachedAttention implements SelfAttention {
  private static final int PAGE_SIZE = 16;

  private final DeviceStream stream;
  private final Config config;
  private final Heads shared;
  private final int capacity;
  private final KvCache cache;
  private final KvCache.Sequence sequence;
  private final Pass prompt;
  private final Pass decoding;
  private int newTokens;

  CachedAttention(
      DeviceStream stream,
      Llama model,
      int capacity,
      Format format,
      Optional<Selection> selection) {
    this.stream = stream;
    config = model.config();
    shared = model.heads();
    this.capacity = capacity;
    KvCacheBuilder builder =
        KvCache.builder(stream)
            .layers(config.layers())
            .heads(config.keyHeads())
            .headSize(config.headSize())
            .type(format.type())
            .pageSize(PAGE_SIZE)
            .pages((capacity + PAGE_SIZE - 1) / PAGE_SIZE);
    Append append = Append.rotary(rotary(stream, config, capacity));
    if (format.dynamicScales()) {
      builder.dynamicScales();
    }
    for (Calibration.Layer layer : format.calibration()) {
      builder.quantization(layer.index(), layer.keys(), layer.values());
    }
    selection.ifPresent(blocks -> builder.summaries(blocks.blockSize()));
    cache = builder.build();
    sequence = cache.add();
    DataType activations = activations(format.type());
    prompt =
        new Pass(
            append, activations, Math.min(MAX_TOKENS, capacity), selection.map(Selection::prompt));
    decoding = new Pass(append, activations, 1, selection.map(Selection::decoding));
  }

  /** Returns the type of the queries and outputs that go with a type of cache. */
  static DataType activations(DataType stored) {
    return stored == DataType.FP32 ? DataType.FP32 : DataType.BF16;
  }

  /** Tabulates a model's rotary embedding for the positions below {@code length}. */
  static Rotary rotary(DeviceStream stream, Config config, int length) {
    int pairs = config.frequencies().size();
    float[] cos = new float[Math.multiplyExact(length, pairs)];
    float[] sin = new float[cos.length];
    for (int position = 0; position < length; position++) {
      for (int pair = 0; pair < pairs; pair++) {
        double angle = position * config.frequencies().get(pair);
        cos[position * pairs + pair] = (float) Math.cos(angle);
        sin[position * pairs + pair] = (float) Math.sin(angle);
      }
    }
    return Rotary.halves(
        stream.tensor(DataType.FP32, length, pairs).copyFrom(cos),
        stream.tensor(DataType.FP32, length, pairs).copyFrom(sin));
  }

  /** Forgets all but the sequence's first tokens. */
  void truncate(int length) {
    cache.truncate(sequence, length);
  }

  @Override
  public void extend(int tokens) {
    newTokens = tokens;
    pass().batch.extend(List.of(sequence), tokens);
  }

  @Override
  public void attend(int layer) {
    Pass pass = pass();
    if (pass.isInPlace) {
      pass.layers.get(layer).forEach(PreparedCall::run);
      return;
    }
    Heads theirs = shared.first(newTokens);
    Heads ours = pass.heads.first(newTokens);
    ours.q().copyFrom(theirs.q());
    ours.k().copyFrom(theirs.k());
    ours.v().copyFrom(theirs.v());
    pass.layers.get(layer).forEach(PreparedCall::run);
    theirs.out().copyFrom(ours.out());
  }

  /** Ends a pass that a graph has run, whose appends the cache cannot see. */
  void markAppended() {
    pass().batch.markAppended();
  }

  private Pass pass() {
    return newTokens == 1 ? decoding : prompt;
  }

  /**
   * How the cache stores keys and values.
   *
   * @param calibration each layer's fixed scales, or nothing
   */
  record Format(DataType type, boolean dynamicScales, List<Calibration.Layer> calibration) {
    static Format plain(DataType type) {
      return new Format(type, false, List.of());
    }
  }

  /** Which blocks of keys attention reads. */
  record Selection(int blockSize, BlockSelection prompt) {
    BlockSelection decoding() {
      return prompt.forDecoding();
    }
  }

  /** Every layer's calls, prepared for up to a number of new tokens. */
  private final class Pass {
    final KvCache.Batch batch;

    /** Whether the model's tensors serve. Those of another device or type are copied. */
    final boolean isInPlace;

    final Heads heads;
    final List<List<PreparedCall>> layers = new ArrayList<>();

    Pass(Append append, DataType type, int tokens, Optional<BlockSelection> selection) {
      batch = cache.newBatch(1, tokens, capacity);
      isInPlace = shared.q().device().equals(stream.device()) && shared.q().type() == type;
      heads = shared.first(tokens).map(it -> isInPlace ? it : stream.tensor(type, it.shape()));
      Tensor q = heads.q();
      // Each layer is done with the lists before the next writes them.
      Optional<Tensor> lists =
          selection.map(
              blocks -> blocks.maxQueries(tokens).newLists(stream, batch.attentionInputs(0, q)));
      for (int layer = 0; layer < config.layers(); layer++) {
        Attention attention = Attention.causal();
        OptionalInt window = config.windows().get(layer);
        if (window.isPresent()) {
          attention = attention.windowLeft(window.getAsInt() - 1L);
        }
        attention = selection.map(attention::blocks).orElse(attention);
        List<PreparedCall> calls = new ArrayList<>();
        calls.add(
            append.prepare(stream, batch.appendInputs(layer, heads.k(), heads.v()).queries(q)));
        AttentionInputs inputs = batch.attentionInputs(layer, q);
        if (selection.isPresent()) {
          calls.add(selection.get().prepareSelect(stream, attention, inputs, lists.orElseThrow()));
          inputs = inputs.blockLists(lists.orElseThrow());
        }
        calls.add(attention.prepare(stream, inputs, AttentionResult.of(heads.out())));
        layers.add(calls);
      }
    }
  }
}
