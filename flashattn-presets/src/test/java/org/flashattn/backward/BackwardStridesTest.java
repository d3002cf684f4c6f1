package org.flashattn.backward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.ALIGNED_GAPS;
import static org.flashattn.fixtures.Arrangement.BROADCAST;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.ONE_ELEMENT;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.Collections;
import java.util.EnumSet;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.GradientComparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Gradients of views, and into views. */
@Tag("kernels")
class BackwardStridesTest {
  private static final int SLOTS = 10;

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachTensorInEachArrangement() {
    for (Arrangement odd : EnumSet.range(HEADS_FIRST, Arrangement.SHIFTED_8_BYTES)) {
      for (int tensor = 0; tensor < 8; tensor++) {
        List<Arrangement> all = new ArrayList<>(Collections.nCopies(8, PACKED));
        all.set(tensor, odd);
        Problem problem = arranged(dense(2, 35, 70).lseGradient(), all);
        boolean isResultGradient = tensor == 4;
        problems.add(
            isResultGradient || Arrangement.ALIGNED.contains(odd) ? problem.tuned() : problem);
      }
      Problem uneven = new Problem(ragged(130, 0, 9).withSpare(2), ragged(70, 4, 140).withSpare(2));
      uneven.type(FP16).size(72).heads(4, 2).causal().sinks(1, 2).lseGradient();
      problems.add(arranged(uneven, Collections.nCopies(8, odd)));
    }
    return Rig.tests(Target.all(), problems);
  }

  /** The gradient of a sum is one number, broadcast. */
  @TestFactory
  Stream<DynamicTest> mixedAndBroadcast() {
    for (Problem problem : Variants.bySize(0, () -> dense(2, 70, 131).heads(4, 2).causal())) {
      problem.arranged(HEADS_FIRST, HEADS_FIRST, PACKED, ALIGNED_GAPS).lseGradient();
      problems.add(problem.gradientsArranged(ONE_ELEMENT, PACKED, ALIGNED_GAPS, HEADS_FIRST));
    }
    for (DataType type : List.of(BF16, FP32)) {
      problems.add(dense(3, 62, 70).type(type).arranged(BROADCAST, BROADCAST, BROADCAST, PACKED));
      problems.add(
          dense(3, 62, 70).type(type).gradientsArranged(BROADCAST, PACKED, PACKED, PACKED));
      problems.add(
          new Problem(ragged(70, 9).withSpare(3), ragged(5, 140))
              .type(type)
              .gradientsArranged(ONE_ELEMENT, PACKED, PACKED, PACKED));
    }
    problems.forEach(Problem::backward);
    return Rig.tests(Target.all(), problems);
  }

  @OnEveryDevice
  void slicesOfOneBuffer(Target target) {
    try (DeviceStream stream = target.open()) {
      for (int size : new int[] {64, 128, 20}) {
        long token = SLOTS * 2L * size;
        Tensor memory = stream.tensor(BF16, 2 * 150 * token);
        sideBySide(stream, memory, dense(2, 150, 150).size(size).causal(), 150 * token, token);
      }
    }
  }

  /** Only the rows are touched, so on the CPU the 4 GiB are address space and not memory. */
  @OnEveryDevice
  void offsetsBeyond32Bits(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor memory = stream.tensor(BF16, (1L << 31) + (1 << 26));
      for (int size : new int[] {64, 20}) {
        sideBySide(stream, memory, dense(3, 70, 70).size(size), 1L << 30, 2048);
        sideBySide(stream, memory, dense(1, 131, 131).size(size), 0, 1L << 24);
      }
    }
  }

  /**
   * Padded to tiles of 128 queries, 8,300 sequences of 16 heads of 128 have over 2^31 elements. The
   * batch is 100 copies of 83 sequences.
   */
  @OnEveryDevice
  void aBatchWhoseTilesPass32Bits(Target target) {
    Problem problem = dense(83, 1, 1).heads(16, 16).size(128).backward().lseGradient();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      BackwardRig small = BackwardRig.after(rig);
      List<Tensor> buffers = Stream.generate(() -> repeat(stream, rig.q, 102)).limit(3).toList();
      List<Tensor> room = buffers.stream().map(it -> it.slice(0, 83, 101 * 83)).toList();

      Attention.full()
          .backward(
              stream,
              AttentionInputs.of(
                  repeat(stream, rig.q, 100),
                  repeat(stream, rig.k, 100),
                  repeat(stream, rig.v, 100)),
              repeat(stream, small.result),
              repeat(stream, small.resultGradient),
              AttentionGradients.of(room.get(0), room.get(1), room.get(2)));

      List<float[]> last = room.stream().map(it -> copy(it, 99).toFloatArray()).toList();
      GradientComparison.verify(rig.workload, "the last 83 sequences", last);
      for (Tensor buffer : buffers) {
        byte[] right = Placed.bytesOf(copy(buffer, 100));
        for (int n = 1; n < 100; n++) {
          assertArrayEquals(right, Placed.bytesOf(copy(buffer, n)), "copy " + n);
        }
        assertArrayEquals(rig.workload.q.data, copy(buffer, 0).toFloatArray(), "before");
        assertArrayEquals(rig.workload.q.data, copy(buffer, 101).toFloatArray(), "after");
      }
    }
  }

  private static Tensor copy(Tensor repeated, long number) {
    return repeated.slice(0, 83 * number, 83 * (number + 1));
  }

  private static AttentionResult repeat(DeviceStream stream, AttentionResult result) {
    return AttentionResult.of(
        repeat(stream, result.output(), 100), repeat(stream, result.lse(), 100));
  }

  private static Tensor repeat(DeviceStream stream, Tensor batch, int copies) {
    long[] shape = batch.shape();
    shape[0] *= copies;
    Tensor repeated = stream.tensor(batch.type(), shape);
    repeated
        .reshape(copies, batch.elements())
        .copyFrom(batch.reshape(batch.elements()).broadcast(copies, batch.elements()));
    return repeated;
  }

  private static Problem arranged(Problem problem, List<Arrangement> all) {
    return problem
        .arranged(all.get(0), all.get(1), all.get(2), all.get(3))
        .gradientsArranged(all.get(4), all.get(5), all.get(6), all.get(7))
        .backward();
  }

  /** Each token holds q, k, v, out, d_out, a neighbour, dq, dk, dv and another neighbour. */
  private static void sideBySide(
      DeviceStream stream, Tensor memory, Problem problem, long batchStride, long tokenStride) {
    Workload data = new Workload(problem.backward());
    List<Tensor> views = data.sideBySide(memory, SLOTS, batchStride, tokenStride);
    AttentionInputs inputs = AttentionInputs.of(views.get(0), views.get(1), views.get(2));
    AttentionResult result =
        AttentionResult.of(views.get(3), stream.tensor(FP32, data.q.shape[0], data.q.shape[1], 2));
    AttentionResult gradient = AttentionResult.of(views.get(4).copyFrom(data.dOut.data));
    AttentionGradients into = AttentionGradients.of(views.get(6), views.get(7), views.get(8));

    problem.attention().forward(stream, inputs, result);
    problem.attention().backward(stream, inputs, result, gradient, into);

    GradientComparison.verify(data, into);
    Comparison.verify(data, result);
    for (int slot : new int[] {0, 5, 9}) {
      assertThat(views.get(slot).toFloatArray())
          .as("slot %s of %s", slot, problem)
          .isEqualTo(data.q.data);
    }
  }
}
