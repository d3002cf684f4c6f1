package org.flashattn.serving;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.INT32;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryInstructionSet;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.DraftTree;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;
import org.flashattn.testkit.Vectors;
import org.flashattn.testkit.Window;
import org.junit.jupiter.api.Tag;

/** Trees and shared prefixes through the steps of a {@link KvCache}. */
@Tag("kernels")
class ForkedCacheTest {
  private static final int SIZE = 64;
  private static final int HEADS = 4;
  private static final int PROMPT = 300;
  private static final int SAMPLES = 5;

  /** A sequence, and which of the model's tokens it holds. */
  private record Text(Sequence sequence, List<Integer> tokens) {}

  /** One layer with one key head, whose steps are calls that were prepared before the first. */
  private static final class Model {
    private final DeviceStream stream;
    private final KvCache cache;
    private final KvCache.Batch batch;
    private final float[] keys = Scores.normal(1, 2 * PROMPT * SIZE, 1, BF16);
    private final float[] values = Scores.normal(2, 2 * PROMPT * SIZE, 1, BF16);
    private final float[] queries = Scores.normal(3, PROMPT * HEADS * SIZE, 1, BF16);
    private final Tensor q;
    private final Tensor newKeys;
    private final Tensor newValues;
    private final Tensor parents;
    private final AttentionResult result;
    private final PreparedCall append;
    private int used;

    Model(DeviceStream stream) {
      this.stream = stream;
      cache =
          KvCache.builder(stream).layers(1).heads(1).headSize(SIZE).type(BF16).pages(99).build();
      batch = cache.newBatch(SAMPLES + 1, PROMPT, 2 * PROMPT);
      q = stream.tensor(BF16, PROMPT, HEADS, SIZE).copyFrom(queries);
      newKeys = stream.tensor(BF16, PROMPT, 1, SIZE);
      newValues = stream.tensor(BF16, PROMPT, 1, SIZE);
      parents = stream.tensor(INT32, PROMPT);
      result = AttentionResult.of(stream.tensor(BF16, PROMPT, HEADS, SIZE));
      append =
          Append.plain()
              .prepare(stream, batch.appendInputs(0, newKeys, newValues).parents(parents));
    }

    Text start(Sequence sequence) {
      Text text = new Text(sequence, new ArrayList<>());
      extend(List.of(text), Drafts.CHAIN, PROMPT);
      return text;
    }

    Text fork(Text text) {
      return new Text(cache.fork(text.sequence), new ArrayList<>(text.tokens));
    }

    /** Starts a step in which each text gets so many drafts, and appends them. */
    void extend(List<Text> texts, Drafts shape, int drafts) {
      int count = texts.size() * drafts;
      batch.extend(
          texts.stream().map(Text::sequence).toList(),
          texts.stream().mapToInt(text -> drafts).toArray());
      newKeys.slice(0, 0, count).copyFrom(keys, used * SIZE, count * SIZE);
      newValues.slice(0, 0, count).copyFrom(values, used * SIZE, count * SIZE);
      for (int b = 0; b < texts.size(); b++) {
        parents.slice(0, (long) b * drafts, (b + 1L) * drafts).copyFrom(shape.parents(b, drafts));
        for (int i = 0; i < drafts; i++) {
          texts.get(b).tokens.add(used++);
        }
      }
      append.run();
    }

    void accept(Text text, int drafts, int... path) {
      batch.accept(text.sequence, path);
      List<Integer> own = text.tokens.subList(text.tokens.size() - drafts, text.tokens.size());
      List<Integer> kept = Arrays.stream(path).mapToObj(own::get).toList();
      own.clear();
      text.tokens.addAll(kept);
    }

    AttentionInputs inputs() {
      return batch.attentionInputs(0, q).parents(parents);
    }

    PreparedCall prepareAttention() {
      return Attention.causal().prepare(stream, inputs(), result);
    }

    void step(PreparedCall attention, List<Text> texts, Drafts shape, int drafts) {
      extend(texts, shape, drafts);
      attention.run();
      float[] out = result.output().slice(0, 0, (long) texts.size() * drafts).toFloatArray();
      for (int row = 0; row < texts.size() * drafts * HEADS; row++) {
        int b = row / HEADS / drafts;
        List<Integer> tokens = texts.get(b).tokens;
        DraftTree tree = new DraftTree(shape.parents(b, drafts), tokens.size());
        int query = row / HEADS % drafts;
        VectorSum expected =
            new Query(
                    Rows.packed(queries, SIZE).get(row),
                    Rows.of(keys, SIZE, j -> tokens.get(j) * SIZE),
                    KeyRange.all(tokens.size()))
                .mask(key -> tree.sees(Window.CAUSAL, query, key))
                .attend()
                .output(Rows.of(values, SIZE, j -> tokens.get(j) * SIZE));
        double[] exact = expected.value();
        double[] error = new double[SIZE];
        for (int c = 0; c < SIZE; c++) {
          error[c] = out[row * SIZE + c] - exact[c];
        }
        assertThat(Math.sqrt(Vectors.dot(error, error) / Vectors.dot(exact, exact)))
            .as("the relative error of row %s", row)
            .isLessThan(1.5 * Numbers.roundoff(BF16));
      }
    }

    /** A plan says whether a call has the hint, since it then differs from one without. */
    boolean hints() {
      String plain = Attention.causal().explain(stream, inputs()).toString();
      return plain.equals(Attention.causal().sharedPrefix().explain(stream, inputs()).toString());
    }
  }

  @OnEveryDevice
  void callsServeEveryStepWhetherOrNotTheirsShared(Target target) {
    try (DeviceStream stream = target.open()) {
      Model model = new Model(stream);
      Text prompt = model.start(model.cache.add());
      PreparedCall unshared = model.prepareAttention();
      List<Text> samples = Stream.generate(() -> model.fork(prompt)).limit(SAMPLES).toList();
      model.step(unshared, samples, Drafts.CHAIN, 1);
      PreparedCall shared = model.prepareAttention();

      model.step(shared, samples, Drafts.BINARY, 4);
      samples.forEach(sample -> model.accept(sample, 4, 0, 1, 3));
      model.step(shared, samples, Drafts.BINARY, 15);
      samples.forEach(sample -> model.accept(sample, 15, 0, 2, 5));
      model.step(shared, samples, Drafts.CHAIN, 1);

      Text stranger = new Text(model.cache.add(), new ArrayList<>());
      model.step(shared, List.of(samples.get(0), stranger, prompt), Drafts.BUSHY, 3);
    }
  }

  @OnEveryInstructionSet
  void theCacheHintsInTheStepsThatSharePages(Target target) {
    try (DeviceStream stream = target.open()) {
      Model model = new Model(stream);
      assertThat(model.hints()).isFalse();
      int[] ids = IntStream.range(0, PROMPT).toArray();
      Text prompt = model.start(model.cache.addPrompt("scope", ids));
      assertThat(model.hints()).isFalse();
      model.extend(List.of(prompt, model.fork(prompt)), Drafts.CHAIN, 1);
      assertThat(model.hints()).isTrue();
      model.extend(
          List.of(prompt, new Text(model.cache.add(), new ArrayList<>())), Drafts.CHAIN, 1);
      assertThat(model.hints()).isFalse();

      model.cache.remember(prompt.sequence, ids);
      Text later = new Text(model.cache.addPrompt("scope", ids), new ArrayList<>());
      model.extend(List.of(prompt, later), Drafts.CHAIN, 1);
      assertThat(model.hints()).isTrue();
    }
  }
}
