package org.flashattn.sparse;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.fixtures.Blocks.lists;
import static org.flashattn.fixtures.Blocks.mask;
import static org.flashattn.fixtures.Blocks.shortLists;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KernelId;
import org.flashattn.KernelId.Kind;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Blocks.Heads;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Plans;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** What holds for block-sparse calls beside their numbers: plans, repeatability and bad data. */
@Tag("kernels")
class BlockCallsTest {
  private static final int[][] BAD_LISTS = {
    {1, 0, 2, 3},
    {0, 1, 1, 2},
    {0, 1, 3, 2},
    {-1, 0, 1, 2},
    {0, -1, 2, -1},
    {2, 2, 2, 2},
    {0, 1, 2, -2},
    {Integer.MIN_VALUE, -1, -1, -1},
    {Integer.MAX_VALUE, 1 << 26, 1 << 25, 0}
  };

  @OnEveryDevice
  void keepingEveryBlockGivesDenseAttention(Target target) {
    for (Problem problem : List.of(dense(2, 200, 300), decoding(1, paged(16, 300, 9)))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.causal());
        for (int queries : new int[] {1, 16, 128}) {
          long rows = Blocks.count(rig.q.size(1), queries);
          Attention sparse = problem.attention().blocks(queries, 128);
          Tensor all = stream.tensor(DataType.BOOL, 1).copyFrom(new boolean[] {true});
          Tensor mask = all.reshape(1, 1, 1, 1).broadcast(1, 1, rows, 3);
          Comparison.verify(rig.workload, sparse.forward(stream, rig.inputs.blockMask(mask)));
          // Blocks past a sequence's end are empty.
          Tensor list = Rig.ints(stream, 0, 1, 2, 3, 1 << 25, Integer.MAX_VALUE, -1);
          Tensor lists = list.reshape(1, 1, 1, 7).broadcast(2, 2, rows, 7);
          Comparison.verify(rig.workload, sparse.forward(stream, rig.inputs.blockLists(lists)));
        }
        for (BlockSelection selection :
            List.of(BlockSelection.moba(64, 5), BlockSelection.shared(64, 0).denseBelow(301))) {
          Attention sparse = problem.attention().blocks(selection);
          Tensor lists = selection.select(stream, sparse, rig.inputs);
          Comparison.verify(rig.workload, sparse.forward(stream, rig.inputs.blockLists(lists)));
        }
      }
    }
  }

  @OnEveryGpu
  void plansShowTunedKernels(Target target) {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {64, 128, 256}) {
      for (Blocks blocks : List.of(lists(1, 128), mask(16, 64), lists(64, 64), mask(128, 128))) {
        problems.add(dense(1, 130, 130).causal().size(size).blocks(blocks).backward());
        problems.add(decoding(130, paged(16, 130)).size(size).blocks(blocks));
        problems.add(decoding(1, paged(16, 130)).heads(4, 1).size(size).blocks(blocks));
      }
    }
    for (DataType type : List.of(DataType.UINT8, DataType.UINT4X2)) {
      Blocks shared = lists(1, 64).heads(Heads.GROUP);
      problems.add(decoding(1, paged(16, 130)).heads(4, 1).cache(type, Per.TOKEN).blocks(shared));
    }
    for (Problem problem : problems) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        assertThat(rig.call.plan().isTuned()).as("%s is tuned", rig).isTrue();
        if (problem.hasBackward && Target.tunesBackward(target.device())) {
          BackwardRig backward = new BackwardRig(rig);
          assertThat(backward.call.plan().isTuned()).as("%s is tuned", backward).isTrue();
        }
      }
    }
  }

  @OnEveryCudaGpu
  void shortListsOfSingleQueriesAreRegrouped(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 150, 512).blocks(shortLists(64)).backward());
      assertThat(Plans.attentionKinds(rig.call.plan())).contains(Kind.REGROUPED_FORWARD);
      assertThat(new BackwardRig(rig).call.plan().kernelIds())
          .extracting(KernelId::kind)
          .contains(Kind.REGROUPED_BACKWARD);
      Rig moba = new Rig(stream, dense(1, 700, 700).selecting(Rule.moba(64, 2)));
      assertThat(Plans.attentionKinds(moba.call.plan())).contains(Kind.REGROUPED_FORWARD);
      assertThat(moba.selection.select.plan().isTuned()).as("%s is tuned", moba.selection).isTrue();
    }
  }

  @OnEveryDevice
  void theSameCallGivesTheSameBits(Target target) {
    for (Blocks blocks : List.of(shortLists(64), mask(16, 64), lists(128, 128))) {
      Problem problem = dense(1, 520, 520).heads(4, 1).causal().blocks(blocks);
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.backward().deterministic());
        rig.call.run();
        float[] out = rig.output();
        BackwardRig backward = new BackwardRig(rig);
        backward.call.run();
        List<float[]> gradients = backward.read();
        for (int n = 0; n < 3; n++) {
          rig.call.run();
          backward.call.run();
          assertThat(Arrays.mismatch(rig.output(), out)).as("%s differs at", rig).isEqualTo(-1);
          assertThat(Arrays.deepEquals(backward.read().toArray(), gradients.toArray()))
              .as("%s repeats", backward)
              .isTrue();
        }
      }
    }
  }

  @TestFactory
  Stream<DynamicTest> listsOutOfOrderAreReported() {
    List<DynamicTest> tests = new ArrayList<>();
    for (Target target : Target.devices()) {
      for (Problem problem :
          List.of(
              dense(2, 70, 1024).heads(1, 1).blocks(shortLists(64).share(1)).backward(),
              decoding(70, paged(16, 70, 1024)).blocks(shortLists(64).share(1)),
              dense(2, 140, 256).blocks(lists(1, 64).share(1)).backward().deterministic(),
              dense(2, 140, 256).blocks(lists(16, 64).share(1)).backward(),
              dense(2, 140, 512).blocks(lists(128, 128).share(1)).backward().deterministic(),
              dense(2, 40, 256).type(DataType.FP32).blocks(lists(16, 64).share(1)).backward(),
              decoding(140, paged(16, 70, 256)).blocks(lists(1, 64).share(1)),
              decoding(1, paged(16, 70, 256)).blocks(lists(1, 64).share(1)),
              decoding(1, padded(0, 70, 256)).heads(4, 1).blocks(lists(1, 64).share(1)))) {
        tests.add(DynamicTest.dynamicTest(problem + " on " + target, () -> spoil(target, problem)));
      }
    }
    return tests.stream();
  }

  @OnEveryDevice
  void sequencesThatOutgrowTheBlocksAreReported(Target target) {
    for (Blocks blocks : List.of(lists(1, 64), mask(16, 64), lists(128, 128), mask(128, 128))) {
      Problem queries = new Problem(ragged(128, 128), ragged(200, 200)).blocks(blocks).backward();
      outgrow(target, queries, true, 0, 127, 256);
    }
    Problem regrouped = new Problem(ragged(128, 128), ragged(300, 300)).blocks(shortLists(64));
    outgrow(target, regrouped.backward(), true, 0, 127, 256);
    for (int queries : new int[] {1, 140}) {
      Problem keys = decoding(queries, ragged(256, 256)).blocks(mask(16, 64));
      outgrow(target, keys, false, 0, 255, 512);
    }
  }

  @OnEveryDevice
  void aSequenceThatOutgrowsItsListsLeavesTheNextOnesAlone(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, new Problem(padded(172, 128, 100), Side.dense(2, 2000)));
      BlockSelection rule = BlockSelection.shared(64, 4);
      Attention attention = Attention.causal().blocks(rule);
      AttentionInputs inputs = rig.inputs.summaries(rule.summarize(stream, rig.inputs));
      Tensor lists = rule.newLists(stream, inputs).slice(2, 0, 1);
      rule.select(stream, attention, inputs, lists);
      int[] before = lists.select(0, 1).toIntArray();

      rig.queryLengths.copyFrom(new int[] {300, 100});
      badData(stream, () -> rule.select(stream, attention, inputs, lists), "too few blocks");
      assertThat(lists.select(0, 1).toIntArray()).isEqualTo(before);
    }
  }

  /** The offsets make the second sequence one token too long. */
  private static void outgrow(Target target, Problem problem, boolean ofQueries, int... offsets) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Tensor tensor = ofQueries ? rig.queryOffsets : rig.keyExtents;
      survive(rig, tensor, List.of(offsets), "too few blocks");
    }
  }

  /** Spoils the last list of the second sequence, and then all of its lists. */
  private static void spoil(Target target, Problem problem) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Tensor lists = rig.blocks.select(0, 1);
      List<int[]> wrong = new ArrayList<>();
      for (int[] list : BAD_LISTS) {
        int[] one = lists.toIntArray();
        System.arraycopy(list, 0, one, one.length - list.length, list.length);
        int[] all = new int[one.length];
        Arrays.setAll(all, i -> list[i % list.length]);
        wrong.addAll(List.of(one, all));
      }
      survive(rig, lists, wrong, "block_lists is out of order");
    }
  }

  /** Each call reports each wrong content, and afterwards is right and has its guard zones. */
  private static void survive(Rig rig, Tensor tensor, List<int[]> wrong, String message) {
    rig.runAndVerify();
    BackwardRig backward = rig.workload.problem.hasBackward ? new BackwardRig(rig) : null;
    int[] right = tensor.toIntArray();
    for (int[] values : wrong) {
      tensor.copyFrom(values);
      for (PreparedCall call :
          backward == null ? List.of(rig.call) : List.of(rig.call, backward.call)) {
        badData(rig.stream, call::run, message, "sequence 1");
      }
    }
    tensor.copyFrom(right);
    rig.runAndVerify();
    if (backward != null) {
      backward.runAndVerify();
    }
  }
}
