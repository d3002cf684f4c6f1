package org.flashattn.forward;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.HOLES;
import static org.flashattn.fixtures.Table.NOISE;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.GradientComparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The tensors with an entry for each query and key: bias, mask and probabilities. */
@Tag("kernels")
class BiasAndMaskTest {
  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> everyBroadcast() {
    for (int n = 0; n < 16; n++) {
      String ones = Table.marking(n, '1');
      String zeros = Table.marking(n, '0');
      Table bias = HOLES.axes(n % 3 == 0 ? zeros : ones).fp32(n / 2 % 2 == 0);
      Table mask = HOLES.axes(n % 3 == 1 ? zeros : ones);
      DataType type = Variants.sixteenBit(n / 4);
      problems.add(dense(2, 70, 136).heads(2, 1).type(type).bias(bias).tuned().backward());
      problems.add(dense(2, 70, 136).heads(2, 1).type(type).size(32).mask(mask).tuned().backward());
      problems.add(decoding(3, paged(16, 150, 40)).heads(4, 2).type(type).bias(bias).mask(mask));
      problems.add(dense(2, 20, 37).type(FP32).size(8).bias(bias).mask(mask).backward());
    }
    return Rig.tests(Target.all(), problems);
  }

  /** With 144 keys, packed rows are aligned to 16 bytes in any type; with 131, in none. */
  @TestFactory
  Stream<DynamicTest> everyArrangement() {
    int turn = 0;
    for (Arrangement arrangement : Arrangement.WRITABLE) {
      for (int keys : new int[] {144, 131}) {
        for (boolean isFp32 : new boolean[] {false, true}) {
          Problem problem = dense(2, 67, keys).heads(2, 1).causal(turn++ % 3 == 0);
          problem.type(Variants.sixteenBit(turn / 4)).size(isFp32 ? 32 : 64).tuned().backward();
          problems.add(problem.bias(HOLES.arranged(arrangement).fp32(isFp32)));
        }
        Table odd = HOLES.arranged(arrangement);
        problems.add(dense(2, 67, keys).size(32).mask(odd).probabilities(arrangement).backward());
        problems.add(
            decoding(2, padded(0, keys, 9)).heads(4, 1).bias(odd).probabilities(arrangement));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** Several tiles each way, so that the whole ones take a fast path and the last ones do not. */
  @TestFactory
  Stream<DynamicTest> alignedRowsAtEachHeadSize() {
    for (int turn = 0; turn < 2; turn++) {
      Table bias = HOLES.fp32(turn == 1);
      problems.addAll(Variants.bySize(turn, () -> dense(1, 270, 395).heads(1, 1).bias(bias)));
    }
    problems.addAll(
        Variants.bySize(1, () -> dense(1, 256, 384).heads(1, 1).causal().bias(NOISE).dropout(0.1)));
    problems.addAll(Variants.bySize(0, () -> dense(1, 270, 300).heads(1, 1).mask(HOLES)));
    problems.forEach(Problem::backward);
    return Rig.tests(Target.all(), problems);
  }

  /** The tables are longer than any sequence, and have NaN past each one's ends. */
  @TestFactory
  Stream<DynamicTest> lengthsOnTheDevice() {
    for (String axes : List.of("bhqk", "1hqk", "b11k")) {
      for (Side keys : List.of(ragged(70, 5, 137, 0).withSpare(6), padded(30, 70, 5, 137, 0))) {
        Side queries = ragged(131, 0, 9, 20).withSpare(4);
        problems.addAll(
            Variants.some(
                problems.size(),
                () -> new Problem(queries, keys).bias(NOISE.axes(axes)).mask(HOLES.axes(axes))));
      }
    }
    problems.forEach(problem -> problem.probabilities(PACKED).backward());
    return Rig.tests(Target.all(), problems);
  }

  /** Sequence 1 is empty in the reference, and is then made longer than the table. */
  @OnEveryDevice
  void aSequenceLongerThanItsTableSeesNothingAndIsReported(Target target) {
    for (int queries : new int[] {2, 70}) {
      for (DataType type : List.of(BF16, FP32)) {
        for (Problem problem :
            List.of(
                decoding(queries, padded(40, 100, 0)).bias(NOISE),
                decoding(queries, padded(40, 100, 0)).mask(HOLES.axes("111k")),
                decoding(queries, padded(40, 100, 0)).probabilities(PACKED))) {
          try (DeviceStream stream = target.open()) {
            Rig rig = new Rig(stream, problem.type(type));
            rig.keyExtents.copyFrom(new int[] {100, 121});
            Expect.badData(stream, rig.call::run, "sequence 1", "bias");
            rig.verify();
          }
        }
      }
    }
  }

  /** Each table's last rows lie more than 2^31 elements from its first. */
  @OnEveryDevice
  void offsetsBeyond32Bits(Target target) {
    assumeTrue(
        target.device().isCpu() || target.device().memoryBytes() > 11L << 30,
        "the tables take 10.3 GiB of the GPU's memory");
    try (DeviceStream stream = target.open()) {
      List<Tensor> memory =
          Stream.of(BF16, DataType.BOOL, BF16)
              .map(type -> stream.tensor(type, (1L << 31) + (1 << 26)))
              .toList();
      for (int size : new int[] {64, 20}) {
        spread(stream, memory, dense(3, 70, 140).size(size), 1L << 30, 1024);
        spread(stream, memory, dense(1, 131, 140).size(size), 0, 1L << 24);
      }
      spread(stream, memory, dense(3, 2, 140), 1L << 30, 1024);
    }
  }

  private static void spread(
      DeviceStream stream, List<Tensor> memory, Problem problem, long batchStride, long rowStride) {
    Rig rig = new Rig(stream, problem.bias(NOISE).mask(HOLES).probabilities(PACKED).backward());
    long[] strides = {batchStride, 256, rowStride, 1};
    List<Tensor> views = memory.stream().map(it -> it.strided(rig.bias.shape(), strides)).toList();
    AttentionInputs inputs =
        rig.inputs.bias(views.get(0).copyFrom(rig.bias)).mask(views.get(1).copyFrom(rig.mask));

    problem.attention().forward(stream, inputs, rig.result.withProbabilities(views.get(2)));
    rig.result.probabilities().copyFrom(views.get(2));
    rig.verify();

    AttentionResult gradient = new BackwardRig(rig).resultGradient;
    GradientComparison.verify(
        rig.workload, problem.attention().backward(stream, inputs, rig.result, gradient));
  }
}
