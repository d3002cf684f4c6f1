package org.flashattn.serving;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.paged;

import java.util.List;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.AppendRig.Pairing;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Parents that make no tree, and calls that cannot have one. */
@Tag("kernels")
class BadTreeTest {
  private static final int[] BAD_PARENTS = {2, 3, -2, Integer.MAX_VALUE, Integer.MIN_VALUE};

  /** The middle sequence is given keys and a bad entry, and must come out as one without keys. */
  @OnEveryDevice
  void aBadEntryLeavesItsSequenceWithoutKeys(Target target) {
    for (Problem problem : withAnEmptySequence()) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.pageTable.select(0, 1).copyFrom(rig.pageTable.select(0, 0).toIntArray());
        rig.keyExtents.copyFrom(new int[] {150, 150, 70});
        for (int parent : BAD_PARENTS) {
          rig.parents.select(0, 1).slice(0, 2, 3).copyFrom(new int[] {parent});
          rig.poison();
          badData(stream, rig.call::run, "parents", "sequence 1");
          rig.verify();
        }
        rig.keyExtents.copyFrom(problem.keys.lengths());
        rig.poison();
        rig.runAndVerify();
      }
    }
  }

  @OnEveryDevice
  void soDoFewerKeysThanDrafts(Target target) {
    for (Problem problem : withAnEmptySequence()) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.pageTable.select(0, 1).copyFrom(rig.pageTable.select(0, 0).toIntArray());
        rig.keyExtents.copyFrom(new int[] {150, problem.queries.tokens() - 1, 70});
        badData(stream, rig.call::run, "parents", "sequence 1");
        rig.verify();
      }
    }
  }

  @OnEveryDevice
  void aBadEntryIsFoundWithoutLengthsToo(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, Problem.dense(2, 70, 90).drafts(Drafts.BUSHY));
      rig.parents.select(0, 1).slice(0, 69, 70).copyFrom(new int[] {69});
      badData(stream, rig.call::run, "parents", "sequence 1");
      assertThat(rig.result.output().select(0, 1).toFloatArray()).containsOnly(0);
    }
  }

  @OnEveryDevice
  void aBadEntryLeavesItsSequenceOutOfAnAppend(Target target) {
    for (int parent : BAD_PARENTS) {
      try (DeviceStream stream = target.open()) {
        Problem problem = decoding(6, paged(16, 20, 40, 6)).drafts(Drafts.BUSHY);
        AppendRig append = new AppendRig(stream, problem).rotate(Pairing.HALVES, 0, 64);
        append.rig.parents.select(0, 1).slice(0, 2, 3).copyFrom(new int[] {parent});
        append.runAndVerifyRefusal(1, "parents");
      }
    }
  }

  @OnEveryDevice
  void attentionRefusesWhatATreeCannotHave(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor q = stream.tensor(BF16, 2, 3, 1, 64);
      Tensor k = stream.tensor(BF16, 2, 64, 1, 64);
      AttentionInputs plain = AttentionInputs.of(q, k, k);
      AttentionInputs tree = plain.parents(stream.tensor(INT32, 2, 3));
      Attention causal = Attention.causal();
      badArgument(() -> Attention.full().explain(stream, tree), "parents", "causal");
      badArgument(() -> causal.diagonal(61).explain(stream, tree), "parents", "diagonal");
      badArgument(
          () -> causal.explain(stream, tree.indices(stream.tensor(INT32, 2, 3, 4))),
          "parents and indices");
      badArgument(
          () -> causal.explain(stream, plain.parents(stream.tensor(INT32, 6))),
          "parents",
          "[2, 3]");
      badArgument(
          () -> causal.explain(stream, plain.parents(stream.tensor(FP32, 2, 3))),
          "parents",
          "int32");

      Tensor lse = stream.tensor(FP32, 2, 3, 1);
      AttentionResult result = AttentionResult.of(stream.tensor(BF16, 2, 3, 1, 64), lse);
      badArgument(() -> causal.backward(stream, tree, result, result), "parents", "backward");
      badArgument(() -> BlockSelection.moba(64, 2).select(stream, causal, tree), "parents");
    }
  }

  @OnEveryDevice
  void anAppendRefusesPositionsBesideParents(Target target) {
    try (DeviceStream stream = target.open()) {
      Problem problem = decoding(3, paged(16, 20)).drafts(Drafts.BINARY);
      AppendRig append = new AppendRig(stream, problem).rotate(Pairing.HALVES, 0, 64);
      AppendInputs inputs = append.inputs();
      badArgument(
          () -> Append.plain().run(stream, inputs.parents(stream.tensor(INT32, 1, 4))),
          "parents",
          "[1, 3]");
      badArgument(
          () -> Append.plain().run(stream, inputs.newKeyLengths(append.rig.parents.select(1, 0))),
          "new_k_len",
          "parents");
      badArgument(append.randomPositions()::prepare, "positions and parents");
    }
  }

  /** One for each kernel that takes a tree. */
  private static List<Problem> withAnEmptySequence() {
    Side keys = paged(16, 150, 0, 70);
    return List.of(
        decoding(3, keys).drafts(Drafts.BINARY).sinks(1, 2),
        decoding(40, keys).heads(2, 1).drafts(Drafts.BUSHY).left(200).alibi(),
        decoding(4, keys).drafts(Drafts.BRAID).type(FP32).size(20).probabilities(PACKED));
  }
}
