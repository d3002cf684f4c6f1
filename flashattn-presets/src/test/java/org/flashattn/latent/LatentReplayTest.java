package org.flashattn.latent;

import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.flashattn.fixtures.Side.paged;

import java.util.List;
import java.util.function.Function;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** A latent call takes its lengths, pages and indices from the device each time that it runs. */
@Tag("kernels")
class LatentReplayTest {
  private static final Side FIRST = paged(16, 3, 600, 0);

  /** As many pages and as wide a table as the first, with the work elsewhere. */
  private static final Side SECOND = paged(16, 597, 0, 16);

  private static final List<Function<Side, Problem>> PROBLEMS =
      List.of(
          keys -> Latent.decoding(8, 2, keys),
          keys -> Latent.decoding(64, 1, keys).cache(Latent.MLA656).thinning(3),
          keys -> Latent.listing(64, 1, keys, Indices.of(200, Indices.Pattern.SCATTERED)));

  @OnEveryDevice
  void aPreparedCall(Target target) {
    for (Function<Side, Problem> problem : PROBLEMS) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.apply(FIRST));
        replay(rig, new Rig(stream, problem.apply(SECOND)), rig.call::run);
      }
    }
  }

  @OnEveryCudaGpu
  void aCapturedCall(Target target) {
    for (Function<Side, Problem> problem : PROBLEMS) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.apply(FIRST));
        CUgraphExec_st graph = capture(stream, rig.call::run);
        replay(
            rig,
            new Rig(stream, problem.apply(SECOND)),
            () -> ok(cudaGraphLaunch(graph, Cuda.stream(stream))));
        ok(cudaGraphExecDestroy(graph));
      }
    }
  }

  /** Launches a rig's call on its own data, and then on another's. */
  private static void replay(Rig rig, Rig other, Runnable launch) {
    launch.run();
    rig.verify();

    rig.q.copyFrom(other.q);
    rig.k.copyFrom(other.k);
    rig.keyExtents.copyFrom(other.keyExtents);
    rig.pageTable.copyFrom(other.pageTable);
    if (rig.indices != null) {
      rig.indices.copyFrom(other.indices);
    }
    rig.poison();
    launch.run();
    Comparison.verify(other.workload, rig.result);
  }
}
