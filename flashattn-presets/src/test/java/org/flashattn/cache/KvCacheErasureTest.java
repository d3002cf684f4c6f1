package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.MLA656;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.cache.OneLayer.repeated;

import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Tokens whose append is left out are zeros, and never what their room held before. */
@Tag("kernels")
class KvCacheErasureTest {
  private static final float SECRET = 768;
  private static final float[] ZERO = {0};

  private record Form(DataType type, int size) {}

  /** Tokens of whole words, of half words, of odd bytes, and with scales inside or beside them. */
  private static final List<Form> FORMS =
      List.of(
          new Form(BF16, 64),
          new Form(BF16, 3),
          new Form(INT8, 5),
          new Form(UINT4X2, 64),
          new Form(E4M3, 64),
          new Form(MLA656, 576));

  @OnEveryDevice
  void aNewSequenceReadsNothingOfAFreedOne(Target target) {
    for (Form form : FORMS) {
      try (DeviceStream stream = target.open()) {
        KvCache cache = builder(stream, form).build();
        OneLayer first = firstLayer(stream, cache, form);
        cache.free(secret(cache, first, 40));

        Sequence heir = cache.add();
        first.extend(heir, 39).append(repeated(2, 39));
        assertThat(first.means(39)).containsOnly(repeated(2, 1), within(0.02f));
        assertThat(first.layer(1).means(39)).as("%s", form).containsOnly(ZERO, within(0f));
        assertThat(first.extend(heir, 1).layer(1).means(1))
            .as("%s", form)
            .containsOnly(ZERO, within(0f));
      }
    }
  }

  @OnEveryDevice
  void tokensThatWereTruncatedAwayDoNotComeBack(Target target) {
    for (boolean forks : new boolean[] {false, true}) {
      try (DeviceStream stream = target.open()) {
        Form form = new Form(INT8, 64);
        KvCache cache = builder(stream, form).build();
        OneLayer layer = firstLayer(stream, cache, form);
        Sequence parent = cache.add();
        layer.extend(parent, 8).append(0, 0, 0, SECRET, SECRET, SECRET, SECRET, SECRET);
        Sequence heir = forks ? cache.fork(parent) : parent;
        cache.truncate(heir, 3);

        assertThat(layer.extend(heir, 5).means(5)).containsOnly(ZERO, within(0f));
        if (forks) {
          assertThat(layer.extend(parent, 2).means(2)[1]).isCloseTo(SECRET / 2, within(4f));
        }
      }
    }
  }

  @OnEveryDevice
  void anAppendThatTheDeviceLeavesOutShowsNothingAndCanBeRepeated(Target target) {
    try (DeviceStream stream = target.open()) {
      Form form = new Form(INT8, 64);
      KvCache cache = builder(stream, form).summaries(64).build();
      OneLayer layer = firstLayer(stream, cache, form);
      cache.free(secret(cache, layer, 128));
      List<Sequence> both = List.of(cache.add(), cache.add());
      float[] tokens = repeated(2, 128);
      tokens[63] = Float.NaN;

      layer.batch().extend(both, 64, 64);
      Expect.badData(stream, () -> layer.append(tokens), "k_new", "sequence 0");
      float[] means = layer.means(128);
      assertThat(new float[] {means[63], means[127]})
          .containsExactly(new float[] {0, 2}, within(0.02f));
      assertThat(summaryOf(layer, cache, both.get(0), 0)).containsOnly(ZERO, within(0f));
      assertThat(summaryOf(layer, cache, both.get(1), 0))
          .containsOnly(repeated(2, 1), within(1e-5f));

      cache.truncate(both.get(0), 0);
      layer.extend(both.get(0), 64).append(repeated(4, 64));
      assertThat(layer.means(64)).containsOnly(repeated(4, 1), within(0.04f));
      assertThat(summaryOf(layer, cache, both.get(0), 0))
          .containsOnly(repeated(4, 1), within(1e-5f));
    }
  }

  /** Pages that are smaller than a block, that do not fit it, and that hold several. */
  @OnEveryDevice
  void summariesAreErasedToo(Target target) {
    for (int pageSize : new int[] {16, 48, 160}) {
      try (DeviceStream stream = target.open()) {
        Form form = new Form(BF16, 64);
        KvCache cache = builder(stream, form).pageSize(pageSize).summaries(64).build();
        OneLayer layer = firstLayer(stream, cache, form);
        Sequence sequence = secret(cache, layer, 192);
        cache.truncate(sequence, 70);

        layer.extend(sequence, 122);
        assertThat(summaryOf(layer, cache, sequence, 0)).containsOnly(SECRET);
        assertThat(summaryOf(layer, cache, sequence, 1)).containsOnly(0);
        assertThat(summaryOf(layer.layer(1), cache, sequence, 2)).containsOnly(0);
      }
    }
  }

  /** Its memory may have been another cache's, and its tokens are wider than one append takes. */
  @OnEveryDevice
  void aNewCacheReadsNothingOfItsMemory(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream).layers(2).heads(9).headSize(128).type(FP32).pages(1).build();
      KvCache.Batch batch = cache.newBatch(1, 16, 16);
      Tensor q = stream.tensor(FP32, 16, 9, 128);
      List<Tensor> stored = Internals.keysAndValuesOf(batch.attentionInputs(1, q));
      stored.forEach(pages -> pages.copyFrom(repeated(SECRET, (int) pages.elements())));

      batch.extend(List.of(cache.add()), 16);
      stored.forEach(pages -> assertThat(pages.toFloatArray()).containsOnly(0));
    }
  }

  private static float[] summaryOf(OneLayer layer, KvCache cache, Sequence sequence, int block) {
    int slot = cache.slots(sequence, 64 * block + 63)[0];
    Tensor page = Internals.summariesOf(layer.inputs(256)).select(0, slot / cache.pageSize());
    return page.select(0, slot % cache.pageSize() / 64).toFloatArray();
  }

  /** A sequence that is full of a large number, in both layers. */
  private static Sequence secret(KvCache cache, OneLayer first, int tokens) {
    Sequence sequence = cache.add();
    first.extend(sequence, tokens).append(repeated(SECRET, tokens));
    first.layer(1).append(repeated(SECRET, tokens));
    return sequence;
  }

  private static OneLayer firstLayer(DeviceStream stream, KvCache cache, Form form) {
    return new OneLayer(stream, cache.newBatch(2, 256, 256), 0, form.size, form.type == MLA656);
  }

  private static KvCacheBuilder builder(DeviceStream stream, Form form) {
    KvCacheBuilder builder =
        KvCache.builder(stream).layers(2).heads(1).headSize(form.size).type(form.type).pages(12);
    if (form.type == MLA656) {
      return builder.latent(512);
    }
    return CacheFormat.isQuantised(form.type) ? builder.dynamicScales() : builder;
  }
}
