package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.cache.MixedModel.ALL;
import static org.flashattn.cache.MixedModel.LAYERS;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Expect.badState;

import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Tensor;
import org.flashattn.cache.MixedModel.Layer;
import org.flashattn.cache.MixedModel.Text;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Which prefixes a cache finds, and which it evicts. Pages have 4 tokens. */
@Tag("kernels")
class PrefixCacheTest {
  private static final List<Layer> FULL =
      List.of(new Layer(FP32, 1, 4, ALL, 0), new Layer(INT8, 1, 4, ALL, 1));

  @OnEveryDevice
  void findsTheLongestPrefixOfItsOwnScope(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, FULL, 4, 16, 0);
      finish(model, "Aa", ids(0, 14));
      assertThat(model.cache.availablePages()).isEqualTo(16);
      assertThat(found(model, "Aa", ids(0, 20))).isEqualTo(12);
      assertThat(found(model, "Aa", ids(0, 12))).as("the last token is left").isEqualTo(8);
      assertThat(found(model, "Aa", 0, 1, 2, 3, 4, 5, 6, 0, 8, 9, 10, 11, 12)).isEqualTo(4);
      assertThat(found(model, "Aa", ids(4, 14))).as("the same ids elsewhere").isZero();
      assertThat(found(model, "Aa")).isZero();
      // Both of these have the hash codes of what is cached.
      assertThat(found(model, "BB", ids(0, 20))).isZero();
      assertThat(found(model, "Aa", 0, 1, 1, 34, 4)).isZero();

      Text text = model.add("Aa", ids(0, 20));
      finish(model, "BB", ids(0, 9));
      model.cache.forget("Aa");
      model.cache.forget("never used");
      assertThat(found(model, "Aa", ids(0, 20))).isZero();
      assertThat(found(model, "BB", ids(0, 20))).isEqualTo(8);
      model.step(text, 7, 7);
    }
  }

  @OnEveryDevice
  void evictsTheLeastRecentlyUsedFromItsEndAndOnlyForRoom(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, FULL, 4, 6, 0);
      finish(model, "a", ids(0, 8));
      finish(model, "a", ids(100, 108));
      Text other = model.step(model.add("b"), new int[8]);
      assertThat(found(model, "a", ids(100, 109))).isEqualTo(8);
      assertThat(found(model, "a", ids(0, 9))).isEqualTo(8);
      model.step(other, 0);
      assertThat(found(model, "a", ids(100, 109))).isEqualTo(4);
      assertThat(found(model, "a", ids(0, 9))).isEqualTo(8);
    }
  }

  @OnEveryDevice
  void aRememberedPageIsNeverWritten(Target target) {
    try (DeviceStream stream = target.open()) {
      for (int pages : new int[] {8, 2}) {
        MixedModel model = new MixedModel(stream, FULL, 4, pages, 0);
        Text text = model.step(model.add("a"), ids(0, 8));
        model.cache.remember(text.sequence(), text.ids());
        model.cache.truncate(text.sequence(), 6);
        text.tokens().subList(6, 8).clear();
        model.cache.free(model.step(text, 50, 51).sequence());
        Text next = model.step(model.add("a", ids(0, 9)), 9);
        assertThat(next.sequence().length() - 1).isEqualTo(pages == 2 ? 4 : 8);
      }
    }
  }

  @OnEveryDevice
  void aWindowOffersThePrefixesWhosePagesItStillHad(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 30, 30);
      Text text = model.step(model.add("a"), ids(0, 8));
      model.cache.remember(text.sequence(), text.ids());
      model.step(model.step(text, ids(8, 28)), ids(28, 32));
      model.cache.remember(text.sequence(), text.ids());
      model.cache.free(text.sequence());
      assertThat(found(model, "a", ids(0, 27))).isEqualTo(8);
      assertThat(found(model, "a", ids(0, 29))).isEqualTo(28);
      model.step(model.add("a", ids(0, 40)), 3, 3);
    }
  }

  @OnEveryDevice
  void takesOnlyWhatEveryLayerWroteUnderItsOwnIds(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, FULL, 4, 16, 0);
      Text text = model.step(model.add("a"), ids(0, 4));
      model.extend(List.of(text), List.of(text.continuation(ids(4, 8))));
      model.appends.get(0).run();
      model.appends.get(0).run();
      badState(() -> model.cache.remember(text.sequence(), ids(0, 8)), "from 4 on", "every layer");
      assertThat(found(model, "a", ids(0, 9))).isZero();
      model.appends.get(1).run();
      model.cache.remember(text.sequence(), ids(0, 9));
      badArgument(() -> model.cache.remember(text.sequence(), ids(1, 9)), "before index 4");
      badArgument(() -> model.cache.remember(model.cache.add(), ids(0, 0)), "no scope");

      model.extend(List.of(text), List.of(text.continuation(ids(8, 12))));
      model.batch.markAppended();
      model.cache.remember(text.sequence(), text.ids());
      // A later step does not make up for one that was left out.
      model.extend(List.of(text), List.of(text.continuation(12)));
      model.extend(List.of(text), List.of(text.continuation(13, 14, 15)));
      model.run();
      badState(() -> model.cache.remember(text.sequence(), text.ids()), "from 12 on");
    }
  }

  @OnEveryDevice
  void takesASequenceWhoseNeighbourLeftTheStepBeforeTheAppends(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, FULL, 4, 16, 0);
      Text text = model.add("a");
      Text gone = model.add("a");
      model.extend(
          List.of(text, gone), List.of(text.continuation(ids(0, 8)), gone.continuation(9)));
      model.cache.free(gone.sequence());
      model.appends.forEach(append -> badData(stream, append::run, "k_len"));

      model.cache.remember(text.sequence(), text.ids());

      Text next = model.add("a", ids(0, 9));
      assertThat(next.tokens()).hasSize(8);
      model.step(next, 8);
    }
  }

  @Test
  void refusesTokensThatTheCpuLeftOutBesideSuchANeighbour() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      KvCacheBuilder builder = KvCache.builder(stream).layers(1).heads(1).headSize(1).pageSize(1);
      KvCache cache = builder.pages(2).type(DataType.INT8).dynamicScales().build();
      KvCache.Batch batch = cache.newBatch(2, 2, 1);
      KvCache.Sequence gone = cache.add();
      KvCache.Sequence spoilt = cache.addPrompt("a", ids(0, 1));
      Tensor x = stream.tensor(FP32, 2, 1, 1).copyFrom(new float[] {1, Float.NaN});
      batch.extend(List.of(gone, spoilt), 1, 1);
      cache.free(gone);
      badData(
          stream, () -> Append.plain().run(stream, batch.appendInputs(0, x, x)), "k_len", "k_new");
      badState(() -> cache.remember(spoilt, ids(0, 1)), "every layer");
    }
  }

  private static int[] ids(int from, int to) {
    return IntStream.range(from, to).toArray();
  }

  private static void finish(MixedModel model, String scope, int[] ids) {
    Text text = model.add(scope, ids);
    model.step(text, Arrays.copyOfRange(ids, text.tokens().size(), ids.length));
    model.cache.remember(text.sequence(), ids);
    model.cache.free(text.sequence());
  }

  private static int found(MixedModel model, String scope, int... ids) {
    Text text = model.add(scope, ids);
    model.cache.free(text.sequence());
    return text.tokens().size();
  }
}
