package org.flashattn.serving;

import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.serving.Turns.thinned;

import java.util.Arrays;
import java.util.List;
import java.util.function.UnaryOperator;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** One prepared call, or one graph of it, serves steps whose lengths, trees and sharing differ. */
@Tag("kernels")
class ReplayedStepTest {
  private static final int SEQUENCES = 6;
  private static final int PAGE = 16;

  /** The tensors that the call reads and writes, with room for any of the steps. */
  private static final class Fixed {
    private final Tensor q;
    private final Tensor k;
    private final Tensor v;
    private final Tensor offsets;
    private final Tensor lengths;
    private final Tensor table;
    private final Tensor parents;
    private final AttentionResult result;
    private final PreparedCall call;

    Fixed(DeviceStream stream, List<Rig> steps) {
      Rig first = steps.get(0);
      long tokens = steps.stream().mapToLong(step -> step.q.size(0)).max().orElseThrow();
      long pages = steps.stream().mapToLong(step -> step.k.size(0)).max().orElseThrow();
      long width = steps.stream().mapToLong(step -> step.pageTable.size(1)).max().orElseThrow();
      q = like(stream, first.q, tokens);
      k = like(stream, first.k, pages);
      v = like(stream, first.v, pages);
      offsets = stream.tensor(INT32, SEQUENCES + 1);
      lengths = stream.tensor(INT32, SEQUENCES);
      table = stream.tensor(INT32, SEQUENCES, width);
      parents = first.parents == null ? null : stream.tensor(INT32, tokens);
      result =
          AttentionResult.of(
              like(stream, first.result.output(), tokens),
              like(stream, first.result.lse(), tokens));
      AttentionInputs inputs =
          AttentionInputs.of(q, k, v).queryOffsets(offsets).keyLengths(lengths).pageTable(table);
      inputs = parents == null ? inputs : inputs.parents(parents);
      call = first.workload.problem.attention().prepare(stream, inputs, result);
    }

    void serve(Rig step, Runnable launch) {
      start(q, step.q).copyFrom(step.q);
      start(k, step.k).copyFrom(step.k);
      start(v, step.v).copyFrom(step.v);
      offsets.copyFrom(step.queryOffsets);
      lengths.copyFrom(step.keyExtents);
      table.slice(1, 0, step.pageTable.size(1)).copyFrom(step.pageTable);
      if (parents != null) {
        start(parents, step.q).copyFrom(step.parents);
      }
      step.poison();
      start(result.output(), step.q).copyFrom(step.result.output());
      start(result.lse(), step.q).copyFrom(step.result.lse());
      launch.run();
      step.result.output().copyFrom(start(result.output(), step.q));
      step.result.lse().copyFrom(start(result.lse(), step.q));
      step.verify();
    }

    private static Tensor like(DeviceStream stream, Tensor tensor, long rows) {
      long[] shape = tensor.shape();
      shape[0] = rows;
      return stream.tensor(tensor.type(), shape);
    }

    private static Tensor start(Tensor whole, Tensor asLongAs) {
      return whole.slice(0, 0, asLongAs.size(0));
    }
  }

  @OnEveryDevice
  void aPreparedCall(Target target) {
    serve(target, false, steps(1, true, it -> it.heads(2, 1).size(32)));
  }

  @OnEveryCudaGpu
  void aGraph(Target target) {
    serve(target, true, steps(6, true, it -> it.heads(8, 2).size(128)));
    serve(target, true, steps(6, false, it -> it.heads(8, 1).size(128).type(FP16)));
    serve(target, true, steps(3, true, it -> it.heads(7, 1).left(900).softcap(9)));
    serve(target, true, steps(3, false, it -> it.heads(4, 1).size(256).cache(E4M3, Per.NONE)));
  }

  private static void serve(Target target, boolean captures, List<Problem> problems) {
    try (DeviceStream stream = target.open()) {
      // They all come first, since each may enlarge the stream's workspace.
      List<Rig> steps = problems.stream().map(problem -> new Rig(stream, problem)).toList();
      Fixed fixed = new Fixed(stream, steps);
      CUgraphExec_st graph = captures ? capture(stream, fixed.call::run) : null;
      Runnable launch =
          captures ? () -> ok(cudaGraphLaunch(graph, Cuda.stream(stream))) : fixed.call::run;
      for (Rig step : steps) {
        fixed.serve(step, launch);
      }
      fixed.serve(steps.get(0), launch);
      if (captures) {
        ok(cudaGraphExecDestroy(graph));
      }
    }
  }

  /** Their caches are `scale` times as long as the numbers here say. */
  private static List<Problem> steps(int scale, boolean hasTrees, UnaryOperator<Problem> model) {
    List<Problem> steps =
        List.of(
            step(scale, ragged(1, 1, 1, 1, 1, 1), 330, 340, 325, 400, 333, 321).sharing(20 * scale),
            step(scale, ragged(4, 4, 4, 4, 4, 4), 500, 20, 260, 4, 333, 90).sharing(0),
            step(scale, ragged(64, 1, 0, 9, 1, 2), 300, 400, 0, 420, 500, 410)
                .sharing(10 * scale, 0, 0, 25 * scale),
            step(scale, ragged(0, 0, 0, 0, 0, 1), 0, 0, 0, 0, 0, 1).sharing(0),
            step(scale, ragged(2, 3, 2, 1, 2, 2), 200, 400, 390, 385, 420, 170)
                .sharing(10 * scale, 24 * scale, 24 * scale, 24 * scale, 10 * scale),
            step(scale, ragged(1, 30 * scale + 70, 1, 1, 26, 1), 90, 100, 600, 7, 30, 16)
                .sharing(0));
    List<Drafts> shapes = List.of(Drafts.values());
    for (int i = 0; i < steps.size(); i++) {
      Problem step = model.apply(steps.get(i));
      if (hasTrees) {
        step.drafts(shapes.get(i % shapes.size()));
      }
    }
    return thinned(steps);
  }

  private static Problem step(int scale, Side queries, int... keys) {
    return new Problem(queries, paged(PAGE, Arrays.stream(keys).map(n -> n * scale).toArray()))
        .causal();
  }
}
