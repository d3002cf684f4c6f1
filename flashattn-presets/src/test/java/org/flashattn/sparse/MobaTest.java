package org.flashattn.sparse;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Rule.moba;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Exact MoBA from the summaries to the gradients. */
@Tag("kernels")
class MobaTest {
  @TestFactory
  Stream<DynamicTest> forwardAndBackward() {
    List<Problem> problems = new ArrayList<>();
    Side tokens = ragged(520, 0, 63, 257, 1);
    for (int size : new int[] {64, 128, 256}) {
      problems.add(dense(1, 700, 700).heads(2, 1).size(size).selecting(moba(64, 2)));
      problems.add(
          new Problem(tokens.withSpare(size / 128), tokens)
              .heads(1, 1)
              .size(size)
              .type(DataType.FP16)
              .selecting(moba(64, 3)));
    }
    problems.add(dense(1, 200, 2100).heads(3, 1).selecting(moba(256, 2)));
    problems.add(dense(1, 200, 4200).heads(1, 1).selecting(moba(512, 2)).lseGradient());
    problems.add(dense(2, 400, 400).selecting(moba(192, 1)).sinks(1, -2).statistics());
    problems.add(decoding(130, padded(70, 900, 100)).selecting(moba(64, 9)));
    problems.add(dense(1, 300, 300).size(12).type(DataType.FP32).selecting(moba(64, 2)));
    problems.add(dense(1, 1100, 1100).heads(16, 8).size(32).selecting(moba(64, 3)));
    problems.add(dense(1, 700, 700).heads(2, 1).size(128).selecting(moba(128, 2)).deterministic());
    problems.add(new Problem(tokens, tokens).selecting(moba(64, 3)).deterministic());
    problems.forEach(Problem::backward);
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> forwardOverPages() {
    List<Problem> problems = new ArrayList<>();
    for (int page : new int[] {1, 16, 48, 256}) {
      problems.add(
          new Problem(ragged(300, 1, 40), paged(page, 1600, 513, 40))
              .heads(2, 1)
              .size(page == 16 ? 128 : 64)
              .selecting(moba(page == 48 ? 64 : 128, 3)));
    }
    return Rig.tests(Target.devices(), problems);
  }

  @OnEveryDevice
  void everyQueryTakesTheSameBlock(Target target) {
    for (boolean deterministic : new boolean[] {false, true}) {
      Problem problem = dense(1, 1500, 1500).heads(2, 1).selecting(moba(64, 2)).backward();
      problem.deterministic = deterministic;
      problem.edit(
          "block 1 stands out",
          data -> {
            data.q.edit((q, at, token, head) -> q[at] = 4);
            data.k.edit((k, at, token, head) -> k[at] += token / 64 == 1 ? 3 : 0);
          });
      Workload workload = new Workload(problem);
      Rig.test(target, workload);
      for (int query = 128; query < 1500; query++) {
        assertThat(workload.blocks.keptBy(0, query % 2, query).stream())
            .containsExactly(1, query / 64);
      }
    }
  }

  @OnEveryDevice
  void theAllocatingCallsGiveTheSameAsThePreparedOnes(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(2, 400, 400).heads(2, 1).selecting(moba(64, 3)));
      rig.runAndVerify();
      BlockSelection moba = BlockSelection.moba(64, 3);
      AttentionInputs inputs = AttentionInputs.of(rig.q, rig.k, rig.v);
      Tensor lists = moba.select(stream, Attention.causal(), inputs);
      assertThat(lists.toIntArray()).isEqualTo(rig.selection.lists.toIntArray());
      Comparison.verify(
          rig.workload, Attention.causal().blocks(moba).forward(stream, inputs.blockLists(lists)));
    }
  }
}
