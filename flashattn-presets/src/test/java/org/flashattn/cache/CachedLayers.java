package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.PreparedCall;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Numbers;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;

/**
 * Two layers of prepared append and attention over a {@link KvCache}, beside a {@link PlainCache}
 * that is told of every operation. The tokens are numbers that every cache type holds exactly.
 */
final class CachedLayers {
  static final int MAX_SEQUENCES = 5;
  static final int MAX_TOKENS = 30;
  private static final int LAYERS = 2;

  /**
   * The cache and its calls.
   *
   * @param latentHeads the query heads over a latent cache's one; 0 for another cache
   * @param entries in each query's indices; 0 for causal attention
   */
  record Form(
      DataType type,
      boolean dynamicScales,
      int headSize,
      int valueSize,
      int pageSize,
      int pages,
      int latentHeads,
      int entries) {
    Form(
        DataType type,
        boolean dynamicScales,
        int headSize,
        int valueSize,
        int pageSize,
        int pages) {
      this(type, dynamicScales, headSize, valueSize, pageSize, pages, 0, 0);
    }

    static Form latent(DataType type, int heads, int pageSize, int pages) {
      return new Form(type, false, 576, 512, pageSize, pages, heads, 0);
    }

    Form listing(int entries) {
      return new Form(
          type, dynamicScales, headSize, valueSize, pageSize, pages, latentHeads, entries);
    }

    boolean isLatent() {
      return latentHeads > 0;
    }

    int queryHeads() {
      return isLatent() ? latentHeads : 4;
    }

    int keyHeads() {
      return isLatent() ? 1 : 2;
    }
  }

  /** A random query, key and value, each by layer and head. */
  final class Token {
    private final float[][][] query = rows(form.queryHeads(), form.headSize);
    private final float[][][] key = rows(form.keyHeads(), form.headSize);
    private final float[][][] value = form.isLatent() ? key : rows(form.keyHeads(), form.valueSize);
  }

  private record Layer(Tensor q, Tensor newKeys, Tensor newValues, Tensor out) {}

  /** A query, and the places of the tokens that it sees. */
  private record QueryToken(Sequence sequence, int place, List<Integer> seen) {}

  final KvCache cache;
  final KvCache.Batch batch;
  final PlainCache<Sequence, Token> model;
  private final DeviceStream stream;
  private final Form form;

  /** Null for causal attention. */
  private final Tensor indices;

  private final Random random = new Random(1);
  private final List<Layer> layers = new ArrayList<>();
  private final List<PreparedCall> calls = new ArrayList<>();
  private final List<QueryToken> step = new ArrayList<>();

  CachedLayers(DeviceStream stream, Form form) {
    this.stream = stream;
    this.form = form;
    cache = build(stream, form);
    batch = cache.newBatch(MAX_SEQUENCES, MAX_TOKENS, form.pages * form.pageSize + MAX_TOKENS);
    model = new PlainCache<>(form.pages, form.pageSize);
    indices = form.entries == 0 ? null : stream.tensor(DataType.INT32, MAX_TOKENS, form.entries);
    DataType type = CacheFormat.isQuantised(form.type) ? BF16 : form.type;
    for (int i = 0; i < LAYERS; i++) {
      Layer layer =
          new Layer(
              stream.tensor(type, MAX_TOKENS, form.queryHeads(), form.headSize),
              stream.tensor(type, MAX_TOKENS, form.keyHeads(), form.headSize),
              stream.tensor(type, MAX_TOKENS, form.keyHeads(), form.valueSize),
              stream.tensor(type, MAX_TOKENS, form.queryHeads(), form.valueSize));
      layers.add(layer);
      AppendInputs fresh =
          form.isLatent()
              ? batch.appendInputs(i, layer.newKeys)
              : batch.appendInputs(i, layer.newKeys, layer.newValues);
      calls.add(Append.plain().prepare(stream, fresh));
      AttentionInputs inputs = batch.attentionInputs(i, layer.q);
      AttentionResult result = AttentionResult.of(layer.out);
      calls.add(
          indices == null
              ? Attention.causal().prepare(stream, inputs, result)
              : Attention.full().prepare(stream, inputs.indices(indices), result));
    }
  }

  private static KvCache build(DeviceStream stream, Form form) {
    KvCacheBuilder builder =
        KvCache.builder(stream)
            .layers(LAYERS)
            .heads(form.keyHeads())
            .headSize(form.headSize)
            .valueSize(form.valueSize)
            .type(form.type)
            .pageSize(form.pageSize)
            .pages(form.pages);
    if (form.isLatent()) {
      builder.latent(form.valueSize);
    }
    if (form.dynamicScales) {
      builder.dynamicScales();
    } else if (CacheFormat.isQuantised(form.type) && form.type != DataType.MLA656) {
      Quantization coarse = quantization(stream, form.type, 0.25f, 5);
      Quantization fine = quantization(stream, form.type, 0.125f, 8);
      if (form.isLatent()) {
        builder.quantization(0, coarse).quantization(1, fine);
      } else {
        builder.quantization(0, coarse, fine).quantization(1, fine, coarse);
      }
    }
    return builder.build();
  }

  private static Quantization quantization(
      DeviceStream stream, DataType type, float scale, float zero) {
    Tensor both = stream.tensor(FP32, 2, 1, 1, 1, 1).copyFrom(new float[] {scale, zero});
    return CacheFormat.isUnsigned(type)
        ? Quantization.of(both.select(0, 0), both.select(0, 1))
        : Quantization.of(both.select(0, 0));
  }

  Sequence add() {
    Sequence sequence = cache.add();
    model.add(sequence);
    return sequence;
  }

  Sequence fork(Sequence parent) {
    Sequence child = cache.fork(parent);
    model.fork(parent, child);
    return child;
  }

  void truncate(Sequence sequence, int length) {
    cache.truncate(sequence, length);
    model.truncate(sequence, length);
  }

  void free(Sequence sequence) {
    cache.free(sequence);
    model.free(sequence);
  }

  /** Extends the sequences, runs the layers and checks their outputs. */
  void step(List<Sequence> sequences, int... counts) {
    extend(sequences, counts);
    run();
    verify();
  }

  /** Starts a step, with new tokens in the layers' inputs. */
  void extend(List<Sequence> sequences, int... counts) {
    batch.extend(sequences, counts);
    model.reserve(sequences, counts);
    step.clear();
    List<Token> fresh = new ArrayList<>();
    for (int i = 0; i < counts.length; i++) {
      List<Token> tokens = model.tokens(sequences.get(i));
      for (int n = 0; n < counts[i]; n++) {
        Token token = new Token();
        step.add(new QueryToken(sequences.get(i), tokens.size(), seenFrom(tokens.size())));
        tokens.add(token);
        fresh.add(token);
      }
    }
    for (int i = 0; i < LAYERS; i++) {
      int layer = i;
      fill(layers.get(i).q, fresh.stream().map(token -> token.query[layer]).toList());
      fill(layers.get(i).newKeys, fresh.stream().map(token -> token.key[layer]).toList());
      if (!form.isLatent()) {
        fill(layers.get(i).newValues, fresh.stream().map(token -> token.value[layer]).toList());
      }
    }
    if (indices != null) {
      uploadIndices();
    }
  }

  /** All tokens up to a place, or a random choice of those that fits a list. */
  private List<Integer> seenFrom(int place) {
    List<Integer> places = new ArrayList<>(IntStream.rangeClosed(0, place).boxed().toList());
    if (indices == null) {
      return places;
    }
    Collections.shuffle(places, random);
    return places.subList(0, Math.min(places.size(), form.entries));
  }

  /** The rows beyond the step's tokens are full of bad entries. */
  private void uploadIndices() {
    int[] all = new int[MAX_TOKENS * form.entries];
    Arrays.fill(all, Integer.MAX_VALUE);
    for (int row = 0; row < step.size(); row++) {
      QueryToken query = step.get(row);
      int[] tokens = new int[form.entries];
      Arrays.setAll(tokens, n -> n < query.seen.size() ? query.seen.get(n) : -1);
      System.arraycopy(
          cache.slots(query.sequence, tokens), 0, all, row * form.entries, form.entries);
    }
    indices.copyFrom(all);
  }

  void run() {
    calls.forEach(PreparedCall::run);
  }

  /** Runs every call, each of which has to find bad data. */
  void runReporting(String cause) {
    calls.forEach(call -> Expect.badData(stream, call::run, cause));
  }

  /** Compares the step's outputs with attention over the model's tokens, in fp64. */
  void verify() {
    for (int layer = 0; layer < LAYERS; layer++) {
      Tensor out = layers.get(layer).out;
      float[] actual = out.toFloatArray();
      double error = 0;
      int at = 0;
      for (QueryToken query : step) {
        List<Token> tokens = model.tokens(query.sequence);
        List<Token> seen = query.seen.stream().map(tokens::get).toList();
        for (int head = 0; head < form.queryHeads(); head++) {
          for (double expected : attend(tokens.get(query.place), seen, layer, head)) {
            error = Math.max(error, Math.abs(actual[at++] - expected));
          }
        }
      }
      // Values are under 1, and are rounded as they are scaled, weighted and stored.
      assertThat(error)
          .as("the error in layer %s of %s", layer, form)
          .isLessThan(3 * Numbers.roundoff(out.type()));
    }
  }

  private double[] attend(Token asking, List<Token> seen, int layer, int head) {
    double[] query = Vectors.widen(asking.query[layer][head]);
    int keyHead = head / (form.queryHeads() / form.keyHeads());
    Rows keys = Rows.computed(query.length, j -> Vectors.widen(seen.get(j).key[layer][keyHead]));
    Rows values =
        Rows.computed(form.valueSize, j -> Vectors.widen(seen.get(j).value[layer][keyHead]));
    return new Query(query, keys, KeyRange.all(seen.size())).attend().output(values).value();
  }

  /** Rows of -m, 0 and m, each with its own m of 1/4, 1/2 or 3/4. */
  private float[][][] rows(int heads, int channels) {
    float[][][] rows = new float[LAYERS][heads][channels];
    for (float[][] layer : rows) {
      for (float[] row : layer) {
        float magnitude = 0.25f * (1 + random.nextInt(3));
        for (int c = 0; c < channels; c++) {
          row[c] = magnitude * (random.nextInt(3) - 1);
        }
      }
    }
    return rows;
  }

  /** Fills the first rows with tokens, and the others with NaN. */
  private static void fill(Tensor tensor, List<float[][]> tokens) {
    float[] values = new float[(int) tensor.elements()];
    Arrays.fill(values, Float.NaN);
    int at = 0;
    for (float[][] token : tokens) {
      for (float[] row : token) {
        System.arraycopy(row, 0, values, at, row.length);
        at += row.length;
      }
    }
    tensor.copyFrom(values);
  }
}
