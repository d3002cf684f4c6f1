package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Mismatches;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.SummaryReference;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** A cache's summaries through random appends, forks and truncations, against fresh ones. */
@Tag("kernels")
class KvCacheSummariesTest {
  private static final int BLOCK = 64;
  private static final int HEADS = 2;
  private static final int SIZE = 32;
  private static final int MAX_SEQUENCES = 4;
  private static final int MAX_TOKENS = 120;
  private static final int MAX_LENGTH = 640;

  @OnEveryDevice
  void followTheirSequencesInPagesOfAnySize(Target target) {
    for (int pageSize : new int[] {16, 40, 64, 100, 256}) {
      exercise(target, BF16, pageSize, false);
    }
  }

  @OnEveryDevice
  void areOfQuantisedKeysAsStored(Target target) {
    exercise(target, DataType.UINT8, 16, false);
    exercise(target, DataType.UINT4X2, 128, false);
  }

  @OnEveryCudaGpu
  void oneGraphAppendsSelectsAndAttends(Target target) {
    exercise(target, BF16, 16, true);
    exercise(target, DataType.UINT4X2, 128, true);
  }

  private static void exercise(Target target, DataType type, int pageSize, boolean asGraph) {
    try (DeviceStream stream = target.open()) {
      Model model = new Model(stream, type, pageSize);
      if (asGraph) {
        CUgraphExec_st graph = capture(stream, model::run);
        serve(model, () -> ok(cudaGraphLaunch(graph, Cuda.stream(stream))));
        ok(cudaGraphExecDestroy(graph));
      } else {
        serve(model, model::run);
      }
    }
  }

  private static void serve(Model model, Runnable step) {
    Random random = new Random(5);
    KvCache cache = model.cache;
    List<Sequence> live = new ArrayList<>(List.of(cache.add()));
    int compared = 0;
    for (int n = 0; n < 50; n++) {
      Collections.shuffle(live, random);
      Sequence chosen = live.get(0);
      int choice = random.nextInt(6);
      if (choice < 2 && live.size() < MAX_SEQUENCES) {
        live.add(cache.fork(chosen));
      } else if (choice == 2 && live.size() > 1) {
        cache.free(live.remove(0));
      } else if (choice > 3) {
        cache.truncate(chosen, Math.max(chosen.length() - random.nextInt(150), 0));
      }
      int[] counts = new int[live.size()];
      int most = n % 3 == 0 ? 1 : MAX_TOKENS / counts.length;
      Arrays.setAll(
          counts, i -> Math.min(random.nextInt(most + 1), MAX_LENGTH - live.get(i).length()));
      model.batch.extend(live, counts);
      model.tokens.copyFrom(Scores.normal(n, (int) model.tokens.elements(), 1, BF16));
      step.run();
      for (Layer layer : model.layers) {
        compared += layer.verify(Arrays.stream(counts).sum(), "step " + n + " of " + model.name);
      }
    }
    assertThat(compared / (HEADS * SIZE)).as("summaries compared").isGreaterThan(300);
  }

  /** Two layers, of which the first has means and the second learned summaries. */
  private static final class Model {
    final String name;
    final KvCache cache;
    final KvCache.Batch batch;
    final Tensor tokens;
    final List<Layer> layers = new ArrayList<>();
    private final List<PreparedCall> calls = new ArrayList<>();

    Model(DeviceStream stream, DataType type, int pageSize) {
      name = type + " in pages of " + pageSize;
      Tensor weights =
          stream
              .tensor(FP32, HEADS, BLOCK, SIZE)
              .copyFrom(SummaryReference.weights(1, HEADS * BLOCK * SIZE));
      KvCacheBuilder builder =
          KvCache.builder(stream)
              .layers(2)
              .heads(HEADS)
              .headSize(SIZE)
              .type(type)
              .pageSize(pageSize)
              .pages(MAX_SEQUENCES * (MAX_LENGTH / pageSize + 2))
              .summaries(BLOCK)
              .summaryWeights(1, weights);
      cache = (CacheFormat.isQuantised(type) ? builder.dynamicScales() : builder).build();
      batch = cache.newBatch(MAX_SEQUENCES, MAX_TOKENS, MAX_LENGTH);
      tokens = stream.tensor(BF16, 3, MAX_TOKENS, HEADS, SIZE);
      BlockSelection means = BlockSelection.shared(BLOCK, 1).forDecoding().maxQueries(MAX_TOKENS);
      for (int i = 0; i < 2; i++) {
        AttentionInputs inputs = batch.attentionInputs(i, tokens.select(0, 2));
        AppendInputs append = batch.appendInputs(i, tokens.select(0, i), tokens.select(0, 1 - i));
        Layer layer = new Layer(stream, i == 0 ? means : means.weights(weights), inputs);
        layers.add(layer);
        calls.add(Append.plain().prepare(stream, append));
        calls.addAll(layer.calls);
      }
    }

    void run() {
      calls.forEach(PreparedCall::run);
    }
  }

  /** Selection and attention over the cache's summaries. */
  private static final class Layer {
    final List<PreparedCall> calls;
    private final DeviceStream stream;
    private final BlockSelection selection;
    private final AttentionInputs inputs;
    private final Attention attention;
    private final Tensor lists;
    private final Tensor out;

    Layer(DeviceStream stream, BlockSelection selection, AttentionInputs inputs) {
      this.stream = stream;
      this.selection = selection;
      this.inputs = inputs;
      attention = Attention.causal().blocks(selection);
      lists = selection.newLists(stream, inputs);
      out = stream.tensor(BF16, MAX_TOKENS, HEADS, SIZE);
      calls =
          List.of(
              selection.prepareSelect(stream, attention, inputs, lists),
              attention.prepare(stream, inputs.blockLists(lists), AttentionResult.of(out)));
    }

    /** Compares a step with one made from fresh summaries, and counts their elements. */
    int verify(int queries, String step) {
      try (Tensor fresh = selection.newSummaries(stream, inputs)) {
        float[] expected = new float[(int) fresh.elements()];
        Arrays.fill(expected, Placed.POISON);
        selection.summarize(stream, inputs, fresh.copyFrom(expected));
        int count =
            compare(Internals.summariesOf(inputs).toFloatArray(), fresh.toFloatArray(), step);
        try (Tensor chosen = selection.select(stream, attention, inputs.summaries(fresh));
            AttentionResult result = attention.forward(stream, inputs.blockLists(chosen))) {
          assertThat(lists.toIntArray()).as("the lists of %s", step).isEqualTo(chosen.toIntArray());
          assertThat(out.slice(0, 0, queries).toFloatArray())
              .as("the output of %s", step)
              .isEqualTo(result.output().slice(0, 0, queries).toFloatArray());
        }
        return count;
      }
    }

    private static int compare(float[] kept, float[] fresh, String step) {
      Mismatches wrong = new Mismatches("summaries", "row");
      int count = 0;
      for (int i = 0; i < fresh.length; i++) {
        if (fresh[i] != Placed.POISON) {
          count++;
          if (Mismatches.isOff(kept[i], fresh[i], 0)) {
            wrong.add(kept[i], fresh[i], 0, i / (HEADS * SIZE));
          }
        }
      }
      wrong.requireNone(step);
      return count;
    }
  }
}
