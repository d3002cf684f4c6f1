package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.cache.CachedLayers.MAX_SEQUENCES;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;

import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.cache.CachedLayers.Form;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** A captured step of append and attention over a {@link KvCache}. */
@Tag("kernels")
class KvCacheGraphTest {
  private static final int STEPS = 100;

  @OnEveryCudaGpu
  void oneGraphServesWhileSequencesJoinAndLeave(Target target) {
    // A step adds at most 8 tokens to a sequence, so 64 pages of 16 hold any one of them.
    int pages = 64 * MAX_SEQUENCES;
    for (DataType type : List.of(BF16, UINT4X2)) {
      serveByGraph(target, new Form(type, type != BF16, 128, 128, 16, pages), STEPS);
    }
  }

  @OnEveryCudaGpu
  void oneGraphServesALatentCache(Target target) {
    int pages = 16 * MAX_SEQUENCES;
    serveByGraph(target, Form.latent(BF16, 64, 16, pages), 16);
    serveByGraph(target, Form.latent(DataType.E4M3, 16, 16, pages), 16);
    serveByGraph(target, Form.latent(DataType.MLA656, 64, 16, pages).listing(6), 16);
  }

  @OnEveryCudaGpu
  void aStepIsNeitherStartedNorLeftDuringCapture(Target target) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, new Form(BF16, false, 64, 64, 16, 4));
      Sequence sequence = layers.add();
      layers.extend(List.of(sequence), 20);
      CUgraphExec_st graph =
          capture(
              stream,
              () -> {
                badState(() -> layers.batch.extend(List.of(sequence), 20), "captur");
                badState(() -> layers.cache.fork(sequence), "captur");
                badState(() -> layers.cache.free(sequence), "captur");
                badState(layers.batch::close, "captur");
                badState(layers.cache::close, "captur");
                layers.run();
              });
      assertThat(sequence.length()).isEqualTo(20);
      assertThat(layers.cache.availablePages()).isEqualTo(2);
      ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
      layers.verify();
      ok(cudaGraphExecDestroy(graph));
      layers.step(List.of(sequence), 1);
    }
  }

  private static void serveByGraph(Target target, Form form, int steps) {
    try (DeviceStream stream = target.open()) {
      CachedLayers layers = new CachedLayers(stream, form);
      CUgraphExec_st graph = capture(stream, layers::run);
      serve(layers, steps, () -> ok(cudaGraphLaunch(graph, Cuda.stream(stream))));
      stream.synchronize();
      ok(cudaGraphExecDestroy(graph));
      assertThat(layers.cache.availablePages()).isEqualTo(form.pages());
    }
  }

  private static void serve(CachedLayers layers, int steps, Runnable launch) {
    Random random = new Random(3);
    List<Sequence> live = new ArrayList<>();
    for (int step = 0; step < steps; step++) {
      if (!live.isEmpty() && random.nextInt(4) == 0) {
        layers.free(live.remove(random.nextInt(live.size())));
      }
      if (live.size() < MAX_SEQUENCES && random.nextInt(3) == 0) {
        live.add(live.isEmpty() || random.nextBoolean() ? layers.add() : layers.fork(live.get(0)));
      }
      layers.extend(live, live.stream().mapToInt(it -> it.length() == 0 ? 8 : 1).toArray());
      launch.run();
      // The other steps are checked through what they leave in the cache.
      if (step % 3 == 0) {
        layers.verify();
      }
    }
    live.forEach(layers::free);
  }
}
