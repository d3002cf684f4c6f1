package org.flashattn.cache;

import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.paged;

import java.util.List;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Decoding starts up while the kernel before it runs, and that one may write the lengths. */
@Tag("kernels")
class LateLengthsTest {
  private static final int[] LENGTHS = {900, 17, 0, 2500};
  private static final List<int[]> EARLIER =
      List.of(
          new int[] {899, 16, 0, 2499},
          new int[] {2500, 0, 900, 17},
          new int[] {0, 0, 0, 0},
          new int[] {-1, Integer.MAX_VALUE, 5, 5});

  /** Of the lengths, scattered so that a copy of them all takes a while. */
  private static final int COPIES = 1 << 15;

  @OnEveryCudaGpu
  void earlierLengthsLeaveNoTrace(Target target) {
    Problem problem = decoding(1, paged(16, LENGTHS)).heads(8, 4).size(128);
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Tensor source = scattered(stream).copyFrom(rig.keyExtents.broadcast(COPIES, LENGTHS.length));
      Tensor copies = scattered(stream);
      Tensor lengths = copies.select(0, COPIES - 1);
      PreparedCall call =
          problem.attention().prepare(stream, rig.inputs.keyLengths(lengths), rig.result);
      CUgraphExec_st graph =
          capture(
              stream,
              () -> {
                copies.copyFrom(source);
                call.run();
              });
      for (int[] earlier : EARLIER) {
        rig.poison();
        lengths.copyFrom(earlier);
        ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
        rig.verify();
      }
      ok(cudaGraphExecDestroy(graph));
    }
  }

  private static Tensor scattered(DeviceStream stream) {
    return stream.tensor(INT32, COPIES, LENGTHS.length, 256).select(2, 0);
  }
}
