package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.cache.CachedLayers.MAX_SEQUENCES;
import static org.flashattn.cache.CachedLayers.MAX_TOKENS;

import java.util.ArrayList;
import java.util.Collections;
import java.util.EnumSet;
import java.util.List;
import java.util.Random;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheFullException;
import org.flashattn.cache.CachedLayers.Form;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Random operations on a cache that is often full, against a plain model of it. */
@Tag("kernels")
class KvCacheModelTest {
  private static final int MAX_LIVE = 8;

  @OnEveryDevice
  void tenThousandOperationsAgreeWithTheModel(Target target) {
    int refusals = exercise(target, new Form(DataType.FP32, false, 8, 4, 4, 48), 10_000);
    assertThat(refusals).as("steps that found the cache full").isBetween(200, 3000);
  }

  @OnEveryDevice
  void everyTypeAgreesWithTheModel(Target target) {
    for (DataType type : EnumSet.complementOf(EnumSet.of(DataType.MLA656))) {
      if (type != DataType.INT32 && type != DataType.BOOL) {
        exercise(target, new Form(type, false, 64, 64, 16, 8), 150);
      }
      if (CacheFormat.isQuantised(type)) {
        exercise(target, new Form(type, true, 64, 64, 16, 8), 150);
      }
    }
  }

  @OnEveryDevice
  void anyPageSizeAgreesWithTheModel(Target target) {
    for (int pageSize : new int[] {1, 3, 128}) {
      exercise(target, new Form(DataType.FP16, false, 64, 64, pageSize, 3 + 60 / pageSize), 200);
    }
  }

  @OnEveryDevice
  void everyLatentTypeAgreesWithTheModel(Target target) {
    for (DataType type : List.of(DataType.FP16, DataType.BF16, DataType.E4M3, DataType.MLA656)) {
      exercise(target, Form.latent(type, 2, 4, 16), 60);
    }
    exercise(target, new Form(DataType.UINT4X2, true, 20, 7, 4, 16, 3, 0), 150);
  }

  @OnEveryDevice
  void slotsFollowTheTokensThroughForks(Target target) {
    exercise(target, Form.latent(DataType.MLA656, 2, 4, 16).listing(5), 60);
    exercise(target, new Form(DataType.FP32, false, 8, 4, 3, 20).listing(5), 500);
  }

  /** Returns how many steps were refused for lack of room. */
  private static int exercise(Target target, Form form, int operations) {
    Random random = new Random(form.pageSize());
    int refusals = 0;
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, form);
      List<Sequence> live = new ArrayList<>();
      for (int done = 0; done < operations; done++) {
        Collections.shuffle(live, random);
        int choice = random.nextInt(20);
        if (live.isEmpty() || (choice < 1 && live.size() < MAX_LIVE)) {
          live.add(layers.add());
        } else if (choice < 5 && live.size() < MAX_LIVE) {
          live.add(layers.fork(live.get(0)));
        } else if (choice < 8) {
          layers.free(live.remove(0));
        } else if (choice < 11) {
          layers.truncate(live.get(0), random.nextInt(live.get(0).length() + 1));
        } else if (!step(layers, live, random)) {
          refusals++;
        }
        compareBooks(layers, live);
      }
      live.forEach(layers::free);
      assertThat(layers.cache.availablePages()).isEqualTo(form.pages());
      stream.synchronize();
    }
    return refusals;
  }

  private static boolean step(CachedLayers layers, List<Sequence> live, Random random) {
    List<Sequence> chosen =
        live.subList(0, Math.min(live.size(), 1 + random.nextInt(MAX_SEQUENCES)));
    int[] counts = random.ints(chosen.size(), 0, MAX_TOKENS / chosen.size() + 1).toArray();
    boolean fits = layers.model.fits(chosen, counts);
    if (fits) {
      layers.step(chosen, counts);
    } else {
      Expect.thrown(KvCacheFullException.class, () -> layers.batch.extend(chosen, counts), "pages");
    }
    return fits;
  }

  private static void compareBooks(CachedLayers layers, List<Sequence> live) {
    assertThat(layers.cache.availablePages()).isEqualTo(layers.model.freePages());
    for (Sequence sequence : live) {
      assertThat(sequence.length()).isEqualTo(layers.model.tokens(sequence).size());
      int room = (int) layers.cache.availableTokens(sequence);
      assertThat(layers.model.fits(List.of(sequence), room)).as("room for %s", room).isTrue();
      assertThat(layers.model.fits(List.of(sequence), room + 1)).as("more room").isFalse();
    }
  }
}
