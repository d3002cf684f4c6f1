package org.flashattn.forward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.flashattn.testkit.DropoutMask;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Every back end drops what {@link DropoutMask} does, and so they all drop the same. */
@Tag("kernels")
class DropoutTest {
  private static final int LONG = 65_536;

  private final List<Problem> problems = new ArrayList<>();

  /** Users rely on a seed's mask staying the same in every release. Each word is a row's keys. */
  @OnEveryDevice
  void aSeedsMaskNeverChanges(Target target) {
    long[] rows = dropped(target, dense(2, 32, 64).dropout(0.5, 2026, 7)).toLongArray();
    assertThat(new long[] {rows[0], rows[9], rows[32 + 18], rows[96 + 31]})
        .containsExactly(
            0x9bfc8d3c9ccb4091L, 0x733ba4b03a312283L, 0xa4294b16c613f10dL, 0x505818eb0bf4fe2cL);
  }

  @OnEveryDevice
  void everyPartOfTheSeedAndTheOffsetCounts(Target target) {
    BitSet base = dropped(target, dense(1, 64, 128).dropout(0.5, 5, 9));
    long[][] others = {
      {5 | Long.MIN_VALUE, 9}, {5 | 1L << 32, 9}, {4, 9}, {5, 10}, {5, 9 | Long.MIN_VALUE}, {9, 5}
    };
    for (long[] other : others) {
      BitSet differences = dropped(target, dense(1, 64, 128).dropout(0.5, other[0], other[1]));
      differences.xor(base);
      assertThat(differences.cardinality() / (2 * 64 * 128.0))
          .as("the share of the mask that changes with %s", Arrays.toString(other))
          .isCloseTo(0.5, within(0.02));
    }
  }

  /** The second number is unsigned, and carries into the offset's high word. */
  @OnEveryDevice
  void aPreparedCallReadsItsOffsetFromTheDeviceAtEachRun(Target target) {
    long offset = 0xFFFF_FFF0L + 0x8000_0001L;
    for (Problem problem : List.of(dense(1, 70, 150), dense(1, 2, 150).type(FP32).size(8))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.dropout(0.5, 7, offset).backward());
        BackwardRig backward = BackwardRig.after(rig);
        float[] expected = rig.output();
        Tensor step = Rig.ints(stream, 0);
        AttentionInputs inputs = rig.inputs.dropoutOffset(step);
        Attention attention = Attention.full().dropout(0.5, 7, 0xFFFF_FFF0L);
        PreparedCall call = attention.prepare(stream, inputs, rig.result);
        call.run();
        assertThat(rig.output()).isNotEqualTo(expected);

        step.copyFrom(new int[] {0x8000_0001});
        call.run();
        assertThat(rig.output()).isEqualTo(expected);
        attention.backward(
            stream, inputs, backward.result, backward.resultGradient, backward.gradients);
        backward.verify();

        Expect.badArgument(
            () -> Attention.full().forward(stream, inputs), "device_offset", "dropout");
        Expect.badArgument(
            () -> attention.forward(stream, inputs.dropoutOffset(Rig.ints(stream, 0, 0))),
            "device_offset has shape");
      }
    }
  }

  /** One wrong bit in forward's mask shows in out, and one in backward's in dv. */
  @TestFactory
  Stream<DynamicTest> eachBitInEachKernel() {
    problems.addAll(Variants.bySize(0, () -> dense(2, 150, 150).heads(2, 1).backward()));
    problems.add(new Problem(ragged(7, 140, 33), ragged(21, 150, 70)).causal().backward());
    problems.add(decoding(1, paged(16, 300, 40)).heads(8, 2).size(128));
    problems.add(decoding(4, paged(37, 300, 40)).heads(6, 2).type(FP16));
    problems.add(decoding(13, paged(16, 200, 40)).heads(2, 2));
    problems.add(new Problem(ragged(1, 70, 2), paged(16, 200, 90, 40)).heads(4, 2).causal());
    problems.forEach(problem -> problem.dropout(0.4).edit("one-hot", DropoutTest::oneHot));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> sharesFromNoneToNearlyAll() {
    for (double share : new double[] {0, 1e-9, 1e-4, 0.1, 0.9, 0.99}) {
      problems.addAll(
          Variants.some(problems.size(), () -> dense(1, 70, 150).dropout(share, -1, -1)));
    }
    problems.add(dense(1, 70, 150).dropout(0.999_999_9));
    // Enough keys for several quick steps in a row.
    for (int turn = 0; turn < 2; turn++) {
      problems.add(
          dense(1, 140, 460).type(Variants.sixteenBit(turn)).dropout(0.3).causal().backward());
    }
    problems.forEach(problem -> problem.probabilities(PACKED).backward());
    return Rig.tests(Target.all(), problems);
  }

  /** A head has 2^32 probabilities, after which a 32-bit counter would start again. */
  @OnEveryDevice
  void identicalHeadsOfALongSequenceDiffer(Target target) {
    Problem problem = dense(1, LONG, LONG).heads(2, 1).size(8).causal().left(7).dropout(0.5);
    problem.backward().tuned().edit("identical heads", data -> data.q.fill(0.5f));
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      BackwardRig.after(rig).runAndVerify();

      float[] out = rig.output();
      int alike = 0;
      for (int at = 0; at < out.length; at += 16) {
        alike += Arrays.equals(out, at, at + 8, out, at + 8, at + 16) ? 1 : 0;
      }
      assertThat(alike).as("queries whose heads agree, of %s", rig).isBetween(1, LONG / 128);
    }
  }

  @TestFactory
  Stream<DynamicTest> numbersOfKeysAndSequencesBeyond16Bits() {
    problems.add(dense(1, 20, LONG + 300).heads(2, 1).size(8).causal().left(400).backward());
    problems.add(decoding(2, paged(256, LONG + 300)).heads(2, 1).size(8).left(400));
    problems.add(dense(LONG + 9, 1, 2).heads(1, 1).size(8).backward());
    problems.add(dense(1, 3, LONG + 300).heads(1, 1).type(FP32).size(4).left(400).backward());
    problems.forEach(problem -> problem.dropout(0.5));
    return Rig.tests(Target.devices(), problems);
  }

  @OnEveryDevice
  void thePlanSaysHowFarToAdvanceTheOffset(Target target) {
    try (DeviceStream stream = target.open()) {
      assertThat(new Rig(stream, dense(1, 9, 9)).call.plan().offsetAdvance()).isZero();
      assertThat(new Rig(stream, dense(1, 9, 9).dropout(0.1)).call.plan().offsetAdvance()).isOne();
    }
  }

  /** The signs of the probabilities, after all results have been checked. */
  private static BitSet dropped(Target target, Problem problem) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem.probabilities(PACKED));
      rig.runAndVerify();
      float[] probabilities = rig.result.probabilities().toFloatArray();
      BitSet dropped = new BitSet();
      for (int at = 0; at < probabilities.length; at++) {
        dropped.set(at, Math.copySign(1, probabilities[at]) < 0);
      }
      return dropped;
    }
  }

  /**
   * Makes the weights equal, and gives each token of v and d_out a channel that few others have.
   */
  private static void oneHot(Workload data) {
    data.q.fill(0);
    for (Workload.Input input : data.dOut == null ? List.of(data.v) : List.of(data.v, data.dOut)) {
      input.fill(0);
      input.edit((x, at, token, head) -> x[at + token % input.channels] = 1);
    }
  }
}
