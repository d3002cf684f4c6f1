package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Numbers;
import org.flashattn.testkit.DraftTree;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Window;

/**
 * Prepared append and attention over a cache whose layers differ, checked in fp64. As in a real
 * model, a token's numbers depend on its scope and on every id up to its own. Each cache type holds
 * them exactly.
 */
final class MixedModel {
  static final int MAX_SEQUENCES = 4;
  static final int MAX_TOKENS = 24;
  static final int ALL = Integer.MAX_VALUE;

  /**
   * One layer.
   *
   * @param window its windowLeft, or {@link #ALL}
   * @param source the layer that stores its keys
   */
  record Layer(DataType type, int heads, int size, int window, int source) {}

  /** Two windows and none, three types, two stacks in one pool, and a layer that reads another. */
  static final List<Layer> LAYERS =
      List.of(
          new Layer(FP32, 1, 8, ALL, 0),
          new Layer(BF16, 2, 4, 5, 1),
          new Layer(DataType.UINT4X2, 1, 8, ALL, 2),
          new Layer(BF16, 2, 4, 5, 3),
          new Layer(BF16, 2, 4, 5, 1),
          new Layer(FP32, 1, 4, 12, 5));

  /** A token, whose seed gives its numbers. */
  record Token(int id, long seed) {}

  /** A sequence, and the tokens that it should hold. */
  record Text(Sequence sequence, String scope, List<Token> tokens) {
    Text on(Sequence other) {
      return new Text(other, scope, new ArrayList<>(tokens));
    }

    int[] ids() {
      return tokens.stream().mapToInt(Token::id).toArray();
    }

    /** The token that follows another, or comes first after null. */
    Token after(Token parent, int id) {
      long before = parent == null ? scope.chars().sum() : parent.seed();
      return new Token(id, new SplittableRandom(before + id).nextLong());
    }

    Token last() {
      return tokens.isEmpty() ? null : tokens.get(tokens.size() - 1);
    }

    List<Token> continuation(int... ids) {
      List<Token> more = new ArrayList<>();
      for (int id : ids) {
        more.add(after(more.isEmpty() ? last() : more.get(more.size() - 1), id));
      }
      return more;
    }
  }

  final KvCache cache;
  final KvCache.Batch batch;
  final List<PreparedCall> appends = new ArrayList<>();
  private final List<PreparedCall> attentions = new ArrayList<>();
  private final List<PreparedCall> treeAttentions = new ArrayList<>();
  private final List<Layer> layers;
  private final Tensor parents;
  // By layer: q, the new keys and the new values; and the output.
  private final List<Tensor> inputs = new ArrayList<>();
  private final List<Tensor> outputs = new ArrayList<>();
  // By sequence, the parents of the step's tokens.
  private List<int[]> trees;

  MixedModel(DeviceStream stream, List<Layer> layers, int pageSize, int pages, int windowPages) {
    this.layers = layers;
    KvCacheBuilder builder =
        KvCache.builder(stream).layers(layers.size()).pageSize(pageSize).pages(pages);
    for (int i = 0; i < layers.size(); i++) {
      Layer layer = layers.get(i);
      if (layer.source != i) {
        builder.layer(i, own -> own.reads(layer.source));
        continue;
      }
      builder.layer(i, own -> own.type(layer.type).heads(layer.heads).headSize(layer.size));
      if (layer.window != ALL) {
        builder.windowPages(windowPages).layer(i, own -> own.windowLeft(layer.window));
      }
      if (CacheFormat.isQuantised(layer.type)) {
        builder.dynamicScales();
      }
    }
    cache = builder.build();
    batch = cache.newBatch(MAX_SEQUENCES, MAX_TOKENS, 4096);
    parents = stream.tensor(DataType.INT32, MAX_TOKENS);
    for (int i = 0; i < layers.size(); i++) {
      prepare(stream, i);
    }
  }

  private void prepare(DeviceStream stream, int i) {
    Layer layer = layers.get(i);
    DataType type = CacheFormat.isQuantised(layer.type) ? BF16 : layer.type;
    Tensor in = stream.tensor(type, 3, MAX_TOKENS, layer.heads, layer.size);
    inputs.add(in);
    outputs.add(stream.tensor(type, MAX_TOKENS, layer.heads, layer.size));
    if (layer.source == i) {
      appends.add(
          Append.plain().prepare(stream, batch.appendInputs(i, in.select(0, 1), in.select(0, 2))));
    }
    Attention attention =
        layer.window == ALL ? Attention.causal() : Attention.causal().windowLeft(layer.window);
    AttentionInputs chains = batch.attentionInputs(i, in.select(0, 0));
    AttentionResult into = AttentionResult.of(outputs.get(i));
    attentions.add(attention.prepare(stream, chains, into));
    treeAttentions.add(attention.sharedPrefix().prepare(stream, chains.parents(parents), into));
  }

  /** A sequence that has as much of a prompt as the cache remembers. */
  Text add(String scope, int... prompt) {
    Text text = new Text(cache.addPrompt(scope, prompt), scope, new ArrayList<>());
    text.tokens.addAll(text.continuation(Arrays.copyOf(prompt, text.sequence.length())));
    return text;
  }

  /** Runs and checks one sequence's step. */
  Text step(Text text, int... ids) {
    step(List.of(text), List.of(text.continuation(ids)));
    return text;
  }

  void step(List<Text> texts, List<List<Token>> fresh) {
    extend(texts, fresh);
    run();
    verify(texts, fresh);
  }

  /** The parents of tokens that follow each other. */
  static List<int[]> chains(List<List<Token>> fresh) {
    return fresh.stream().map(own -> IntStream.range(-1, own.size() - 1).toArray()).toList();
  }

  void extend(List<Text> texts, List<List<Token>> fresh) {
    extend(texts, fresh, chains(fresh));
  }

  void extend(List<Text> texts, List<List<Token>> fresh, List<int[]> trees) {
    batch.extend(
        texts.stream().map(Text::sequence).toList(), fresh.stream().mapToInt(List::size).toArray());
    for (int i = 0; i < texts.size(); i++) {
      texts.get(i).tokens.addAll(fresh.get(i));
    }
    this.trees = trees;
    int[] entries = trees.stream().flatMapToInt(IntStream::of).toArray();
    parents.copyFrom(Arrays.copyOf(entries, MAX_TOKENS));
    List<Token> all = fresh.stream().flatMap(List::stream).toList();
    for (int i = 0; i < layers.size(); i++) {
      Layer layer = layers.get(i);
      float[] values = new float[(int) inputs.get(i).elements()];
      Arrays.fill(values, Float.NaN);
      for (int part = 0; part < 3; part++) {
        int at = part * values.length / 3;
        for (int row = 0; row < all.size() * layer.heads; row++) {
          for (double x : row(all.get(row / layer.heads), i, part, row % layer.heads)) {
            values[at++] = (float) x;
          }
        }
      }
      inputs.get(i).copyFrom(values);
    }
  }

  void run() {
    appends.forEach(PreparedCall::run);
    attentions.forEach(PreparedCall::run);
  }

  /** As {@link #run}, with the parents and the hint of a shared prefix, which suit any step. */
  void runTrees() {
    appends.forEach(PreparedCall::run);
    treeAttentions.forEach(PreparedCall::run);
  }

  void verify(List<Text> texts, List<List<Token>> fresh) {
    for (int layer = 0; layer < layers.size(); layer++) {
      float[] actual = outputs.get(layer).toFloatArray();
      double error = 0;
      int at = 0;
      for (int i = 0; i < texts.size(); i++) {
        List<Token> tokens = texts.get(i).tokens;
        DraftTree tree = new DraftTree(trees.get(i), tokens.size());
        int before = tokens.size() - fresh.get(i).size();
        for (int query = 0; query < fresh.get(i).size(); query++) {
          for (int head = 0; head < layers.get(layer).heads; head++) {
            for (double expected : attend(tokens, tree, before, query, layer, head)) {
              error = Math.max(error, Math.abs(actual[at++] - expected));
            }
          }
        }
      }
      // Values are under 1, and are rounded as they are scaled, weighted and stored.
      assertThat(error)
          .as("the error in layer %s", layer)
          .isLessThan(3 * Numbers.roundoff(outputs.get(layer).type()));
    }
  }

  private double[] attend(
      List<Token> tokens, DraftTree tree, int before, int query, int index, int head) {
    Layer layer = layers.get(index);
    Rows keys = Rows.computed(layer.size, j -> row(tokens.get(j), layer.source, 1, head));
    Rows values = Rows.computed(layer.size, j -> row(tokens.get(j), layer.source, 2, head));
    Window window = new Window(layer.window, 0, 0);
    KeyRange kept = new KeyRange(Math.max(before - layer.window, 0), tokens.size());
    return new Query(row(tokens.get(before + query), index, 0, head), keys, kept)
        .mask(key -> tree.sees(window, query, key))
        .attend()
        .output(values)
        .value();
  }

  /** A row of -m, 0 and m, with an m of 1/4, 1/2 or 3/4. */
  private double[] row(Token token, int layer, int part, int head) {
    SplittableRandom random = new SplittableRandom(token.seed + 100L * layer + 10L * part + head);
    double magnitude = 0.25 * (1 + random.nextInt(3));
    double[] row = new double[layers.get(layer).size];
    for (int c = 0; c < row.length; c++) {
      row[c] = magnitude * (random.nextInt(3) - 1);
    }
    return row;
  }
}
