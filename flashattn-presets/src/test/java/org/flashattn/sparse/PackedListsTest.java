package org.flashattn.sparse;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Rule.moba;
import static org.flashattn.fixtures.Rule.shared;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Corruption;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;

/** The lists that a ragged batch gets by default, which its spare tokens ask the rigs for. */
@Tag("kernels")
class PackedListsTest {
  private static final Side TOKENS = ragged(0, 300, 0, 0, 128, 1, 257, 7, 0).withSpare(130);

  @TestFactory
  Stream<DynamicTest> eachWayOfSelectingAndAttending() {
    List<Problem> problems = new ArrayList<>();
    for (int best : new int[] {0, 2}) {
      for (DataType type : List.of(BF16, FP32)) {
        for (Rule rule : List.of(moba(64, best + 1), shared(64, best))) {
          problems.add(
              new Problem(TOKENS, TOKENS).heads(2, 1).type(type).selecting(rule).backward());
          Side mixed = ragged(1, 0, 140, 8, 9, 1).withSpare(3);
          Side cache = paged(16, 700, 9, 400, 330, 200, 1);
          problems.add(new Problem(mixed, cache).heads(4, 2).type(type).selecting(rule));
        }
      }
    }
    problems.add(new Problem(TOKENS, TOKENS).selecting(moba(64, 2)).deterministic().backward());
    problems.add(new Problem(TOKENS, TOKENS).selecting(moba(64, 2)).softcap(3));
    return Rig.tests(Target.devices(), problems);
  }

  /** Room for the longest sequence in each would take gigabytes. */
  @OnEveryDevice
  void memoryIsLinearInTheTokensHoweverTheyAreShared(Target target) {
    int[] even = IntStream.rangeClosed(0, 256).map(b -> 256 * b).toArray();
    int[] skewed = IntStream.rangeClosed(0, 4096).map(b -> b == 0 ? 0 : 61_440 + b).toArray();
    for (int[] offsets : List.of(even, skewed)) {
      try (DeviceStream stream = target.open()) {
        Tensor x = stream.tensor(BF16, 65_536, 2, 64);
        Tensor cu = Rig.ints(stream, offsets);
        AttentionInputs inputs = AttentionInputs.of(x, x, x).queryOffsets(cu).keyOffsets(cu);
        long before = stream.allocatedBytes();
        BlockSelection moba = BlockSelection.moba(64, 3);
        Tensor lists = moba.newLists(stream, inputs);
        Attention attention = Attention.causal().blocks(moba);
        moba.prepareSelect(
            stream, attention, inputs.summaries(moba.newSummaries(stream, inputs)), lists);

        assertThat(lists.shape()).containsExactly(65_536, 2, 3);
        assertThat(BlockSelection.shared(64, 0).newLists(stream, inputs).shape())
            .containsExactly(512L + offsets.length - 1, 2, 5);
        // A GPU pads each sequence's summaries to a step of 32 blocks.
        long padding = target.device().isCpu() ? 0 : 16_384L * offsets.length;
        assertThat(stream.allocatedBytes() - before - padding).isLessThan(2 * x.elements());
      }
    }
  }

  /** Work for each pair of a sequence and a token would not end. */
  @OnEveryDevice
  void manyShortSequencesTakeLinearTime(Target target) {
    int[] lengths = IntStream.range(0, 80_000).map(b -> b == 9 ? 300 : b % 3).toArray();
    Side tokens = ragged(lengths).withSpare(1);
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, new Problem(tokens, tokens).heads(1, 1).size(8).causal());
      BlockSelection all = BlockSelection.moba(64, 5);
      Attention attention = Attention.causal().blocks(all);
      Tensor lists = all.select(stream, attention, rig.inputs);
      attention.forward(stream, rig.inputs.blockLists(lists), rig.result);
      rig.verify();
    }
  }

  @OnEveryDevice
  void badOffsetsAreReportedAndStayWithinTheLists(Target target) {
    for (Rule rule : List.of(moba(64, 3), shared(64, 1))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, new Problem(TOKENS, TOKENS).heads(2, 1).selecting(rule));
        rig.runAndVerify();
        Corruption.upTo("cu_q", rig.queryOffsets, rig.q.size(0))
            .survive(
                stream,
                new SplittableRandom(1),
                rig.selection.select::run,
                () -> rig.workload.problem.attention().forward(stream, rig.inputs));
        rig.runAndVerify();
      }
    }
  }

  @Test
  void packedListsNeedARaggedQAndTheirNumberOfRows() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor x = stream.tensor(BF16, 1, 300, 1, 8);
      AttentionInputs dense = AttentionInputs.of(x, x, x);
      AttentionInputs ragged =
          AttentionInputs.of(x.select(0, 0), x, x).queryOffsets(Rig.ints(stream, 0, 300));
      Tensor lists = stream.tensor(INT32, 2, 1, 4);
      Attention tiles = Attention.causal().blocks(128, 64);
      badArgument(() -> tiles.explain(stream, dense.blockLists(lists)), "block_lists", "rank");
      badArgument(() -> tiles.explain(stream, ragged.blockLists(lists)), "expected 3 packed rows");
    }
  }
}
