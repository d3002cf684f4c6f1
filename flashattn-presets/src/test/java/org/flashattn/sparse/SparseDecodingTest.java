package org.flashattn.sparse;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;

import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;

/** A step of selection and attention over a cache: what it reads, and that it replays. */
@Tag("kernels")
class SparseDecodingTest {
  private static final int[] LENGTHS = {2000, 1024, 300};

  @OnEveryDevice
  void readsOnlyTheSummariesAndTheChosenBlocks(Target target) {
    for (Problem problem : steps()) {
      try (DeviceStream stream = target.open()) {
        Rig whole = new Rig(stream, problem);
        whole.runAndVerify();
        Workload data = whole.workload;
        assertThat(spoilUnchosen(data, data.k)).as("keys left out").isGreaterThan(2000);
        spoilUnchosen(data, data.v);

        Rig spoiled = new Rig(stream, data);
        spoiled.selection.summaries.copyFrom(whole.selection.summaries);
        spoiled.selection.select.run();
        spoiled.call.run();
        assertThat(spoiled.selection.lists.toIntArray())
            .isEqualTo(whole.selection.lists.toIntArray());
        spoiled.verify();
      }
    }
  }

  @OnEveryCudaGpu
  void aGraphFollowsTheLengths(Target target) {
    for (Problem problem : steps()) {
      problem.rule.denseBelow(1024);
      replay(target, problem);
    }
    replay(target, decoding(200, paged(16, LENGTHS)).selecting(Rule.moba(128, 3)));
    replay(target, decoding(200, padded(0, LENGTHS)).selecting(Rule.shared(64, 1)));
  }

  private static void replay(Target target, Problem problem) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      rig.keyExtents.copyFrom(new int[] {700, 1023, 0});
      CUgraphExec_st graph =
          capture(
              stream,
              () -> {
                rig.selection.run();
                rig.call.run();
              });
      ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
      rig.keyExtents.copyFrom(LENGTHS);
      rig.selection.poison();
      rig.poison();
      ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
      rig.selection.verify();
      rig.verify();
      ok(cudaGraphExecDestroy(graph));
    }
  }

  private static List<Problem> steps() {
    return List.of(
        step(paged(16, LENGTHS), 64).size(128),
        step(padded(0, LENGTHS), 128).type(DataType.FP16),
        step(paged(256, LENGTHS), 64).cache(DataType.UINT8, Per.TOKEN),
        step(paged(16, LENGTHS), 64).cache(DataType.UINT4X2, Per.TOKEN));
  }

  private static Problem step(Side keys, int block) {
    return decoding(1, keys).heads(8, 2).selecting(Rule.shared(block, 1).decoding());
  }

  /** Makes NaN of the rows that no query keeps, or of their scales, and counts them. */
  private static int spoilUnchosen(Workload data, Workload.Input input) {
    int group = data.problem.queryHeads / input.heads;
    int count = 0;
    for (int b = 0; b < LENGTHS.length; b++) {
      for (int head = 0; head < input.heads; head++) {
        var kept = data.blocks.keptBy(b, head * group, 0);
        for (int token :
            IntStream.range(0, LENGTHS[b])
                .filter(t -> !kept.get(data.blocks.blockOf(t)))
                .toArray()) {
          int at = input.at(b, token, head);
          Arrays.fill(input.data, at, at + input.channels, Float.NaN);
          if (input.quantised != null) {
            input.quantised.scales[at / input.channels] = Float.NaN;
          }
          count++;
        }
      }
    }
    return count;
  }
}
