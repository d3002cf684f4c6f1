package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.cache.MixedModel.LAYERS;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.thrown;

import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.KvCacheFullException;
import org.flashattn.Tensor;
import org.flashattn.cache.MixedModel.Text;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Layers that differ, and those with a window. */
@Tag("kernels")
class MixedLayersTest {
  @OnEveryDevice
  void aWindowRunsAHundredThousandTokensInItsOwnPages(Target target) {
    int length = Target.isEmulated(target.device()) ? 400 : 100_000;
    int chunk = 40;
    try (DeviceStream stream = target.open()) {
      // The window and a chunk span at most 12 pages.
      KvCache cache = builder(stream).layers(1).layer(0, own -> own.windowLeft(127)).build();
      KvCache.Batch batch = cache.newBatch(1, chunk, length);
      Tensor zeros = stream.tensor(FP32, chunk, 1, 1).copyFrom(new float[chunk]);
      Tensor places = stream.tensor(FP32, chunk, 1, 1);
      Tensor out = stream.tensor(FP32, chunk, 1, 1);
      Sequence sequence = cache.add();
      for (int first = 0; first < length; first += chunk) {
        float[] values = new float[chunk];
        for (int i = 0; i < chunk; i++) {
          values[i] = (float) ((first + i) % 997);
        }
        batch.extend(List.of(sequence), chunk);
        Append.plain().run(stream, batch.appendInputs(0, zeros, places.copyFrom(values)));
        Attention.causal()
            .windowLeft(127)
            .forward(stream, batch.attentionInputs(0, zeros), AttentionResult.of(out));
        // Equal weights give the mean of the window's values.
        IntStream window = IntStream.rangeClosed(Math.max(first - 127, 0), first);
        double mean = window.map(place -> place % 997).average().orElseThrow();
        assertThat((double) out.toFloatArray()[0]).isCloseTo(mean, within(0.05));
      }
      int[] table = batch.pageTable().toIntArray();
      assertThat(IntStream.of(table).limit((length - chunk - 127) / 16)).containsOnly(-1);
      cache.free(sequence);
      assertThat(cache.availablePages()).isEqualTo(12);
    }
  }

  @OnEveryDevice
  void aStepThatOneWindowHasNoRoomForChangesNothing(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 20, 5);
      Text text = model.step(model.add("a"), new int[16]);
      thrown(KvCacheFullException.class, () -> model.step(text, new int[9]), "windowLeft 12");
      assertThat(IntStream.of(0, 1, 5).map(model.cache::availableLayerPages))
          .containsExactly(16, 1, 1);
      assertThat(model.cache.availableTokens(text.sequence())).isEqualTo(8);
      model.step(text, new int[8]);
    }
  }

  @OnEveryDevice
  void whatAWindowHasLeftBehindIsRefused(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 20, 20);
      Sequence sequence = model.step(model.step(model.add("a"), new int[20]), 1).sequence();
      badArgument(() -> model.cache.truncate(sequence, 19), "length is 19", "0 or at least 20");
      badArgument(() -> model.cache.slots(1, sequence, 11), "is 11", "at least 12");
      badState(() -> model.cache.slots(sequence, 20), "a layer for slots");
      badState(model.batch::pageTable, "layerPageTable");

      Tensor q = stream.tensor(BF16, 1, 2, 4);
      AttentionInputs inputs = model.batch.attentionInputs(4, q);
      Attention causal = Attention.causal();
      for (Attention wide :
          List.of(
              causal, causal.windowLeft(6), causal.chunk(7), causal.windowLeft(5).diagonal(0))) {
        badArgument(() -> wide.explain(stream, inputs), "windowLeft of at most 5");
      }
      assertThat(causal.chunk(6).explain(stream, inputs)).isNotNull();
      badArgument(() -> model.batch.appendInputs(4, q, q), "layer 4 reads layer 1");
    }
  }

  @OnEveryDevice
  void givingBackPagesLeavesAnotherBatchsStep(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 20, 20);
      Sequence sequence = model.step(model.add("a"), new int[20]).sequence();
      model.cache.newBatch(1, 1, 64).extend(List.of(sequence), 1);
      badData(stream, model.appends.get(1)::run, "k_len");
    }
  }

  @Test
  void aRollbackKeepsWhatSeveralStepsOfDraftsNeed() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      KvCache cache =
          builder(stream).pageSize(1).layer(1, own -> own.windowLeft(2).rollback(3)).build();
      KvCache.Batch batch = cache.newBatch(1, 1, 12);
      Sequence sequence = cache.add();
      for (int step = 0; step < 12; step++) {
        batch.extend(List.of(sequence), 1);
      }
      assertThat(cache.availableLayerPages(1)).isEqualTo(12 - (2 + 3 + 1));
      badArgument(() -> cache.truncate(sequence, 7), "at least 8");
      cache.truncate(sequence, 8);
      batch.extend(List.of(sequence), 1);
      assertThat(cache.slots(1, sequence, 6, 7, 8)).doesNotHaveDuplicates().doesNotContain(-1);
      badArgument(builder(stream).layer(0, own -> own.rollback(1))::build, "a windowLeft too");
    }
  }

  @Test
  void refusesSettingsThatDoNotFit() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      badArgument(builder(stream).layer(2, own -> own.heads(1))::build, "layer is 2");
      badArgument(builder(stream).layer(1, own -> own.reads(1))::build, "an earlier one");
      badArgument(builder(stream).layer(1, own -> own.reads(0).heads(2))::build, "of its own");
      badArgument(builder(stream).windowPages(4)::build, "a layer with a window");
      badArgument(() -> builder(stream).layer(0, own -> own.windowLeft(-1)), "windowLeft is -1");
      badArgument(
          builder(stream).layers(1).layer(0, own -> own.windowLeft(8)).summaries(64)::build,
          "a layer without a window");
      assertThat(stream.allocatedBytes()).isZero();
    }
  }

  private static KvCacheBuilder builder(DeviceStream stream) {
    return KvCache.builder(stream).layers(2).heads(1).headSize(1).type(FP32).pages(12);
  }
}
