package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.cache.MixedModel.LAYERS;
import static org.flashattn.fixtures.Expect.badArgument;

import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.Rotary;
import org.flashattn.SavedSequence;
import org.flashattn.Tensor;
import org.flashattn.cache.MixedModel.Text;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;
import org.junit.jupiter.api.Tag;

/** Keeping one path through a tree of drafts. */
@Tag("kernels")
class DraftTreeTest {
  private static final int SIZE = 8;
  private static final int PROMPT = 62;

  /** The block's summary is made of rotated keys and their scales, so it shows all three. */
  @OnEveryDevice
  void leavesWhatAppendingThePathWouldHave(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream)
              .layers(2)
              .heads(1)
              .headSize(SIZE)
              .type(DataType.INT8)
              .dynamicScales()
              .summaries(64)
              .pages(16)
              .build();
      KvCache.Batch batch = cache.newBatch(2, PROMPT, 80);
      Tensor tokens = random(stream, 1, PROMPT + 6, 1, SIZE);
      Append append =
          Append.rotary(
              Rotary.halves(random(stream, 2, 80, SIZE / 2), random(stream, 3, 80, SIZE / 2)));
      Sequence tree = cache.add();
      batch.extend(List.of(tree), PROMPT);
      appendAll(stream, append, batch, tokens);
      Sequence line = cache.fork(tree);
      int[] path = {1, 3, 5};
      for (int draft : path) {
        batch.extend(List.of(line), 1);
        appendAll(stream, append, batch, tokens.slice(0, PROMPT + draft, PROMPT + 6));
      }

      Tensor drafts = tokens.slice(0, PROMPT, PROMPT + 6);
      Tensor parents = stream.tensor(INT32, 6).copyFrom(new int[] {-1, -1, 0, 1, 2, 3});
      batch.extend(List.of(line, tree), 0, 6);
      for (int layer = 0; layer < 2; layer++) {
        append.run(stream, batch.appendInputs(layer, drafts, drafts).parents(parents));
      }
      batch.accept(tree, path);
      assertThat(tree.length()).isEqualTo(line.length());

      try (SavedSequence saved = cache.save(tree)) {
        Sequence restored = cache.restore(saved);
        for (int layer = 0; layer < 2; layer++) {
          AttentionInputs inputs = batch.attentionInputs(layer, drafts);
          float[] expected = summary(cache, inputs, line);
          assertThat(expected).doesNotContain(0f);
          assertThat(summary(cache, inputs, tree)).isEqualTo(expected);
          assertThat(summary(cache, inputs, restored)).isEqualTo(expected);
        }
      }
    }
  }

  /** Without parents, for a model whose windowLeft is 3. */
  @OnEveryDevice
  void aMaskAndAWiderWindowAttendOverATree(Target target) {
    int[] parents = {-1, 0, 0, 1, 2};
    int before = 20;
    int length = before + parents.length;
    int[] positions = IntStream.range(0, length).toArray();
    boolean[] seen = new boolean[parents.length * length];
    for (int i = 0; i < parents.length; i++) {
      positions[before + i] = parents[i] < 0 ? before : positions[before + parents[i]] + 1;
      for (int j = before + i; positions[j] >= positions[before + i] - 3; ) {
        seen[i * length + j] = true;
        j = j > before ? before + parents[j - before] : j - 1;
      }
    }
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream)
              .layers(1)
              .heads(1)
              .headSize(SIZE)
              .type(FP32)
              .pageSize(1)
              .pages(32)
              .layer(0, own -> own.windowLeft(8))
              .build();
      KvCache.Batch batch = cache.newBatch(1, before, length);
      Tensor tokens = random(stream, 1, length, 1, SIZE);
      Tensor drafts = tokens.slice(0, before, length);
      List<Sequence> one = List.of(cache.add());
      batch.extend(one, before);
      Append.plain().run(stream, batch.appendInputs(0, tokens, tokens));
      batch.extend(one, parents.length);
      Append.plain().run(stream, batch.appendInputs(0, drafts, drafts));
      Tensor mask = stream.tensor(DataType.BOOL, 1, 1, parents.length, length).copyFrom(seen);
      float[] out =
          Attention.causal()
              .windowLeft(8)
              .forward(stream, batch.attentionInputs(0, drafts).mask(mask))
              .output()
              .select(0, 4)
              .toFloatArray();

      int[] window = {before - 1, before, before + 2, before + 4};
      Rows rows = Rows.of(tokens.toFloatArray(), SIZE, j -> window[j] * SIZE);
      double[] expected =
          new Query(rows.get(3), rows, KeyRange.all(4)).attend().output(rows).value();
      assertThat(Vectors.widen(out)).containsExactly(expected, within(1e-5));
    }
  }

  @OnEveryDevice
  void refusesWhatIsNoPathOfTheStep(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 8, 8);
      Text text = model.step(model.add("a"), 1, 2, 3);
      Sequence sequence = text.sequence();
      badArgument(() -> model.batch.accept(sequence, 0, 3), "path[1] is 3", "3 new tokens");
      badArgument(() -> model.batch.accept(sequence, 1, 1), "path[1] is 1", "ascending");
      badArgument(() -> model.batch.accept(sequence, -1), "path[0] is -1");
      model.cache.fork(sequence);
      badArgument(() -> model.batch.accept(sequence, 1), "not in the batch's step");
      model.step(text, 4);
      model.cache.newBatch(1, 1, 8).extend(List.of(sequence), 1);
      badArgument(() -> model.batch.accept(sequence, 0), "has grown since");
    }
  }

  private static void appendAll(
      DeviceStream stream, Append append, KvCache.Batch batch, Tensor tokens) {
    for (int layer = 0; layer < 2; layer++) {
      append.run(stream, batch.appendInputs(layer, tokens, tokens));
    }
  }

  private static float[] summary(KvCache cache, AttentionInputs inputs, Sequence sequence) {
    int page = cache.slots(sequence, 63)[0] / cache.pageSize();
    return Internals.summariesOf(inputs).select(0, page).toFloatArray();
  }

  private static Tensor random(DeviceStream stream, int seed, long... shape) {
    Tensor tensor = stream.tensor(FP32, shape);
    return tensor.copyFrom(Scores.normal(seed, (int) tensor.elements(), 1, FP32));
  }
}
