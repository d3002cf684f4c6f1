package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Expect.nullArgument;
import static org.flashattn.fixtures.Expect.thrown;

import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceOutOfMemoryException;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Batch;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.KvCacheFullException;
import org.flashattn.PreparedCall;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.cache.CachedLayers.Form;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Threads;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Sharing, refusals and lifetimes of a {@link KvCache}. */
@Tag("kernels")
class KvCacheTest {
  private static final Form FOUR_PAGES_OF_FOUR = new Form(FP32, false, 8, 8, 4, 4);

  @OnEveryDevice
  void aForkTakesNoPageUntilItIsWritten(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, new Form(INT8, true, 64, 64, 4, 4));
      Sequence parent = layers.add();
      layers.step(List.of(parent), 10);
      Sequence child = layers.fork(parent);
      assertThat(layers.cache.availablePages()).isEqualTo(1);

      layers.step(List.of(child, parent), 2, 1);
      assertThat(layers.cache.availablePages()).isZero();
      layers.step(List.of(parent), 1);
    }
  }

  @OnEveryDevice
  void aSequenceThatIsTruncatedIntoASharedPageLeavesItAlone(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, FOUR_PAGES_OF_FOUR);
      Sequence parent = layers.add();
      layers.step(List.of(parent), 8);
      Sequence child = layers.fork(parent);
      layers.truncate(parent, 1);
      assertThat(layers.cache.availableTokens(parent)).isEqualTo(7);
      layers.step(List.of(parent), 3);
      layers.step(List.of(child), 1);
    }
  }

  @OnEveryDevice
  void aBatchsTensorsGiveTheSlotsOfEachStep(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache = builder(stream).pageSize(3).pages(8).build();
      Batch batch = cache.newBatch(3, 9, 12);
      Tensor table = batch.pageTable();
      Tensor lengths = batch.keyLengths();
      Sequence parent = cache.add();
      batch.extend(List.of(parent), 7);
      List<Sequence> step = List.of(cache.fork(parent), parent);
      batch.extend(step, 3, 1);

      assertThat(batch.queryOffsets().toIntArray()).containsExactly(0, 3, 4, 4);
      assertThat(lengths.toIntArray()).containsExactly(10, 8, 0);
      int size = cache.pageSize();
      for (int row = 0; row < step.size(); row++) {
        int[] pages = table.select(0, row).toIntArray();
        int[] tokens = IntStream.range(0, step.get(row).length()).toArray();
        assertThat(Arrays.stream(tokens).map(t -> pages[t / size] * size + t % size).toArray())
            .isEqualTo(cache.slots(step.get(row), tokens));
      }
      cache.free(parent);
      assertThat(lengths.toIntArray()).containsExactly(10, -1, 0);
    }
  }

  @Test
  void aBatchsTensorsCanBeNeitherWrittenNorClosed() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Batch batch = builder(stream).build().newBatch(1, 1, 1);
      List<Tensor> views = List.of(batch.pageTable(), batch.queryOffsets(), batch.keyLengths());
      for (Tensor view : views) {
        view.close();
        badArgument(() -> view.slice(0, 0, 1).copyFrom(new int[1]), "is a read-only view");
      }
      batch.close();
      views.forEach(view -> badState(view::address, "closed"));
      closed(batch::pageTable, "the batch is closed");
    }
  }

  @OnEveryDevice
  void aRefusedStepChangesNothing(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, FOUR_PAGES_OF_FOUR);
      Batch batch = layers.batch;
      Sequence a = layers.add();
      Sequence b = layers.add();
      Sequence freed = layers.add();
      layers.free(freed);
      Sequence foreign = builder(stream).build().add();
      List<Sequence> six = Stream.generate(layers::add).limit(6).toList();
      Batch small = layers.cache.newBatch(1, 30, 6);
      layers.extend(List.of(a, b), 5, 2);

      thrown(
          KvCacheFullException.class, () -> batch.extend(List.of(a, b), 4, 3), "2 more", "1 free");
      badArgument(() -> batch.extend(List.of(a, b, a), 1, 1, 1), "sequences[2] repeats");
      closed(() -> batch.extend(List.of(a, freed), 1, 1), "freed");
      badArgument(() -> batch.extend(List.of(a, foreign), 1, 1), "another cache");
      badArgument(() -> batch.extend(List.of(a, b), 1), "newTokens has 1", "expected 2");
      badArgument(() -> batch.extend(List.of(a, b), 1, -1), "newTokens[1] is -1");
      badArgument(() -> batch.extend(List.of(a), Integer.MAX_VALUE), "maxLength");
      badArgument(() -> batch.extend(List.of(a, b), 16, 15), "31", "maxTokens, 30");
      badArgument(() -> batch.extend(six, new int[6]), "sequences is 6", "0 to 5");
      badArgument(() -> small.extend(List.of(a), 2), "maxLength of 6");
      nullArgument(() -> batch.extend(Arrays.asList(a, null), 1, 1), "sequence");
      badArgument(() -> layers.cache.truncate(a, 6), "length is 6", "0 to 5");
      badArgument(() -> layers.cache.truncate(a, -1), "length is -1");
      badArgument(() -> layers.cache.free(foreign), "another cache");
      closed(() -> layers.cache.fork(freed), "freed");
      closed(freed::length, "freed");
      layers.cache.free(freed);

      assertThat(List.of(a.length(), b.length(), layers.cache.availablePages()))
          .containsExactly(5, 2, 1);
      layers.run();
      layers.verify();
    }
  }

  @OnEveryDevice
  void callsTouchNoPageOfASequenceThatLeftTheStep(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, FOUR_PAGES_OF_FOUR);
      Batch stale = layers.cache.newBatch(1, 3, 3);
      Tensor junk = stream.tensor(FP32, 3, 2, 8).copyFrom(Numbers.counting(48));
      PreparedCall append = Append.plain().prepare(stream, stale.appendInputs(0, junk, junk));
      List<Consumer<Sequence>> endings =
          List.of(layers.cache::free, sequence -> layers.cache.truncate(sequence, 0));
      for (Consumer<Sequence> ending : endings) {
        Sequence gone = layers.cache.add();
        stale.extend(List.of(gone), 3);
        ending.accept(gone);
        Sequence heir = layers.add();
        layers.step(List.of(heir), 3);

        badData(stream, append::run, "k_len");
        layers.step(List.of(heir), 1);
      }
    }
  }

  @OnEveryDevice
  void aForkAffectsOnlyTheStepThatItsSequenceIsIn(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, FOUR_PAGES_OF_FOUR);
      Sequence idle = layers.add();
      Sequence busy = layers.add();
      layers.extend(List.of(busy), 3);
      layers.fork(idle);
      layers.run();
      layers.verify();

      layers.fork(busy);
      layers.runReporting("k_len");
      layers.step(List.of(busy), 1);
    }
  }

  @OnEveryDevice
  void theOtherSequencesOfAStepGoOnWhenSomeLeave(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, new Form(FP32, false, 8, 8, 4, 32));
      List<Consumer<Sequence>> exits =
          List.of(layers::free, layers::fork, sequence -> layers.truncate(sequence, 1));
      for (Consumer<Sequence> exit : exits) {
        List<Sequence> all = Stream.generate(layers::add).limit(4).toList();
        layers.extend(all, 2, 3, 2, 5);
        exit.accept(all.get(2));
        exit.accept(all.get(0));
        layers.runReporting("k_len");
        // These queries read what the interrupted step wrote, in every layer.
        layers.step(List.of(all.get(1), all.get(3)), 1, 1);
      }
    }
  }

  @OnEveryDevice
  void inputsNeedARowForEachOfTheStepsTokens(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache = builder(stream).build();
      Batch batch = cache.newBatch(2, 8, 8);
      Tensor five = stream.tensor(BF16, 5, 2, 8);
      Tensor four = five.slice(0, 0, 4);
      List<Sequence> both = List.of(cache.add(), cache.add());
      batch.extend(both, 3, 2);
      badArgument(() -> batch.appendInputs(0, four, five), "newKeys has 4 rows", "5 tokens");
      badArgument(() -> batch.appendInputs(0, five, four), "newValues has 4 rows", "5 tokens");
      badArgument(() -> batch.attentionInputs(0, four), "q has 4 rows", "5 tokens");
      assertThat(batch.appendInputs(0, five, five)).isNotNull();
      both.forEach(cache::free);
      assertThat(batch.attentionInputs(0, four)).isNotNull();
    }
  }

  @OnEveryDevice
  void stepsMayBeQueuedWithoutWaiting(Target target) {
    // With one token a step and one a page, each step uploads other lengths and another entry.
    int steps = 200;
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          builder(stream).headSize(1).heads(1).type(FP32).pageSize(1).pages(steps).build();
      Batch batch = cache.newBatch(1, 1, steps);
      Tensor values = stream.tensor(FP32, steps, 1, 1).copyFrom(Numbers.counting(steps));
      Tensor zero = values.slice(0, 0, 1);
      Tensor means = stream.tensor(FP32, steps, 1, 1);
      Sequence sequence = cache.add();
      for (int i = 0; i < steps; i++) {
        batch.extend(List.of(sequence), 1);
        Append.plain().run(stream, batch.appendInputs(0, zero, values.slice(0, i, i + 1)));
        AttentionResult into = AttentionResult.of(means.slice(0, i, i + 1));
        Attention.causal().prepare(stream, batch.attentionInputs(0, zero), into).run();
      }
      float[] actual = means.toFloatArray();
      for (int i = 0; i < steps; i++) {
        assertThat(Math.abs(actual[i] - i / 2.0)).as("step %s", i).isLessThan(0.01);
      }
    }
  }

  @OnEveryDevice
  void aStepMayHave65536Sequences(Target target) {
    int count = 65_536;
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          builder(stream).headSize(1).heads(1).type(FP32).pageSize(1).pages(count).build();
      Batch batch = cache.newBatch(count, count, 2);
      int[] ones = new int[count];
      Arrays.fill(ones, 1);
      batch.extend(Stream.generate(cache::add).limit(count).toList(), ones);
      Tensor values = stream.tensor(FP32, count, 1, 1).copyFrom(Numbers.counting(count));
      Tensor zeros = stream.tensor(FP32, count, 1, 1).copyFrom(new float[count]);
      Append.plain().run(stream, batch.appendInputs(0, zeros, values));
      Tensor out = Attention.causal().forward(stream, batch.attentionInputs(0, zeros)).output();
      assertThat(out.toFloatArray()).isEqualTo(Numbers.counting(count));
    }
  }

  @OnEveryDevice
  void closingFreesEverythingAndLaterUseThrows(Target target) {
    DeviceStream stream = target.open();
    Tensor x = stream.tensor(BF16, 1, 2, 8);
    long before = stream.allocatedBytes();
    KvCache cache = builder(stream).type(UINT4X2).dynamicScales().build();
    Sequence sequence = cache.add();
    Batch first = cache.newBatch(1, 1, 1);
    Batch second = cache.newBatch(1, 1, 1);
    AppendInputs inputs = first.appendInputs(0, x, x);
    first.extend(List.of(sequence), 1);

    first.close();
    first.close();
    closed(() -> first.extend(List.of()), "the batch is closed");
    closed(() -> first.attentionInputs(0, x), "the batch is closed");
    closed(() -> Append.plain().run(stream, inputs), "is closed");
    cache.truncate(sequence, 0);

    cache.close();
    cache.close();
    assertThat(stream.allocatedBytes()).isEqualTo(before);
    closed(cache::add, "the cache is closed");
    closed(sequence::length, "the cache is closed");
    closed(() -> second.extend(List.of()), "the cache is closed");
    closed(() -> cache.newBatch(1, 1, 1), "the cache is closed");

    KvCache orphan = builder(stream).build();
    stream.close();
    closed(orphan::availablePages, "the stream is closed");
    orphan.close();
  }

  @OnEveryDevice
  @Tag("driver-errors")
  void aCacheThatDoesNotFitLeaksNothing(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCacheBuilder huge = builder(stream).layers(1 << 20).pages(1 << 27);
      thrown(DeviceOutOfMemoryException.class, huge::build, "bytes");
      assertThat(stream.allocatedBytes()).isZero();
    }
  }

  @Test
  void refusesBadSettings() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Quantization good = Quantization.of(stream.tensor(FP32, 1, 1, 2, 8));
      Quantization perToken = Quantization.of(stream.tensor(FP32, 4, 16, 2, 1));
      long before = stream.allocatedBytes();
      badState(() -> KvCache.builder(stream).layers(1).build(), "heads is not set");
      badArgument(() -> builder(stream).pageSize(0), "pageSize is 0");
      badArgument(() -> builder(stream).headSize(577), "headSize is 577", "1 to 576");
      badArgument(() -> builder(stream).type(INT32), "type is INT32");
      badArgument(builder(stream).type(UINT4X2).valueSize(7)::build, "valueSize is 7", "even");
      badArgument(builder(stream).dynamicScales()::build, "BF16", "dynamicScales");
      badArgument(builder(stream).quantization(0, good, good)::build, "BF16", "quantization");
      KvCacheBuilder bytes = builder(stream).type(INT8).layers(2).quantization(0, good, good);
      badArgument(bytes::build, "layer 1 has no quantization");
      badArgument(bytes.quantization(1, good, perToken)::build, "layer 1's value scale", "2 or 1");
      badArgument(bytes.dynamicScales()::build, "both");
      badArgument(
          builder(stream).type(E4M3).quantization(0, good, good).quantization(1, good, good)::build,
          "layer is 1");
      assertThat(stream.allocatedBytes()).isEqualTo(before);

      KvCache cache = builder(stream).build();
      badArgument(() -> cache.newBatch(0, 1, 1), "maxSequences is 0");
      badArgument(() -> cache.newBatch(1 << 20, 1, 1 << 20), "maxSequences is 1048576");
      badArgument(() -> cache.newBatch(1, 1, 1).attentionInputs(1, good.scale()), "layer is 1");
    }
  }

  @Test
  void threadsShareACache() throws Exception {
    try (DeviceStream stream = Device.cpu().newStream()) {
      KvCache cache = builder(stream).pages(64).build();
      Sequence prefix = cache.add();
      cache.newBatch(1, 20, 20).extend(List.of(prefix), 20);
      Runnable worker =
          () -> {
            Batch batch = cache.newBatch(1, 40, 60);
            for (int round = 0; round < 200; round++) {
              Sequence own = cache.fork(prefix);
              batch.extend(List.of(own), 40);
              cache.free(own);
            }
          };
      Threads.together(Collections.nCopies(4, worker));
      assertThat(cache.availablePages()).isEqualTo(62);
    }
  }

  private static KvCacheBuilder builder(DeviceStream stream) {
    return KvCache.builder(stream).layers(1).heads(2).headSize(8).type(BF16).pages(4);
  }
}
