package org.flashattn.forward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Arrangement.ALIGNED_GAPS;
import static org.flashattn.fixtures.Arrangement.BROADCAST;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.EnumSet;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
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

/** Attention over views. */
@Tag("kernels")
class StridesTest {
  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachTensorInEachArrangement() {
    for (Arrangement odd : EnumSet.range(HEADS_FIRST, Arrangement.SHIFTED_8_BYTES)) {
      problems.add(dense(2, 70, 131).arranged(odd, PACKED, PACKED, PACKED));
      problems.add(dense(2, 70, 131).arranged(PACKED, odd, PACKED, PACKED));
      problems.add(dense(2, 70, 131).arranged(PACKED, PACKED, odd, PACKED));
      problems.add(dense(2, 70, 131).arranged(PACKED, PACKED, PACKED, odd));
      problems.add(dense(2, 33, 70).type(FP32).size(24).causal().arranged(odd, odd, odd, odd));
      problems.add(
          new Problem(ragged(130, 0, 9), ragged(70, 4, 140))
              .type(FP16)
              .size(72)
              .causal()
              .arranged(odd, odd, odd, odd));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> mixedAndBroadcast() {
    for (DataType type : List.of(BF16, FP32)) {
      for (List<Arrangement> mix :
          List.of(
              List.of(HEADS_FIRST, HEADS_FIRST, PACKED, ALIGNED_GAPS),
              List.of(PACKED, BROADCAST, BROADCAST, PACKED),
              List.of(HEADS_FIRST, PACKED, BROADCAST, HEADS_FIRST))) {
        problems.add(
            dense(3, 62, 131)
                .type(type)
                .heads(4, 2)
                .size(128)
                .arranged(mix.get(0), mix.get(1), mix.get(2), mix.get(3)));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @OnEveryDevice
  void packedQkvWithTheOutputBesideIt(Target target) {
    Workload data = new Workload(dense(2, 150, 150).heads(3, 3).causal());
    try (DeviceStream stream = target.open()) {
      Tensor packed = stream.tensor(BF16, 2, 150, 4 * 3 * 64).reshape(2, 150, 4, 3, 64);
      Tensor q = packed.select(2, 0).copyFrom(data.q.data);
      Tensor k = packed.select(2, 1).copyFrom(data.k.data);
      Tensor v = packed.select(2, 2).copyFrom(data.v.data);
      AttentionResult into =
          AttentionResult.of(packed.select(2, 3), stream.tensor(FP32, 2, 150, 3));

      Attention.causal().prepare(stream, AttentionInputs.of(q, k, v), into).run();

      Comparison.verify(data, into);
      assertThat(q.toFloatArray()).isEqualTo(data.q.data);
      assertThat(v.toFloatArray()).isEqualTo(data.v.data);
    }
  }

  @OnEveryDevice
  void stridedAndBroadcastLengths(Target target) {
    Workload data = new Workload(new Problem(Side.dense(3, 20), padded(30, 77, 77, 77)));
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, data);
      Tensor table = stream.tensor(INT32, 3, 2).copyFrom(new int[] {-1, 77, -1, 77, -1, 77});
      for (Tensor lengths : List.of(table.select(1, 1), Rig.ints(stream, 77).broadcast(3))) {
        Comparison.verify(data, Attention.full().forward(stream, rig.inputs.keyLengths(lengths)));
      }
    }
  }

  /** Only the rows are touched, so on the CPU the 4 GiB are address space and not memory. */
  @OnEveryDevice
  void offsetsBeyond32Bits(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor memory = stream.tensor(BF16, (1L << 31) + (1 << 26));
      for (int size : new int[] {64, 20}) {
        spread(stream, memory, dense(3, 70, 70).size(size), 1L << 30, 1024);
        spread(stream, memory, dense(1, 131, 131).size(size), 0, 1L << 24);
      }
    }
  }

  /**
   * Runs with q, k, v, a neighbour, the output and another neighbour side by side in each token.
   */
  private static void spread(
      DeviceStream stream, Tensor memory, Problem problem, long batchStride, long tokenStride) {
    Workload data = new Workload(problem);
    List<Tensor> views = data.sideBySide(memory, 6, batchStride, tokenStride);
    AttentionInputs inputs = AttentionInputs.of(views.get(0), views.get(1), views.get(2));
    AttentionResult into =
        AttentionResult.of(views.get(4), stream.tensor(FP32, data.q.shape[0], data.q.shape[1], 2));

    problem.attention().prepare(stream, inputs, into).run();

    Comparison.verify(data, into);
    assertThat(views.get(3).toFloatArray()).as("before out, %s", problem).isEqualTo(data.q.data);
    assertThat(views.get(5).toFloatArray()).as("after out, %s", problem).isEqualTo(data.q.data);
  }
}
