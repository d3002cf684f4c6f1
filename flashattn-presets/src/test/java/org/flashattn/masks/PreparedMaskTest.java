package org.flashattn.masks;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.RUNS;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.Random;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** A mask that is prepared once, for many calls. */
@Tag("kernels")
class PreparedMaskTest {
  /** The rig prepares under other options than those of the call. */
  @TestFactory
  Stream<DynamicTest> servesCallsWithAnyOptions() {
    Table lowest = Table.runs(-0x1.FEp127f).axes("b1qk");
    List<Problem> problems =
        List.of(
            dense(2, 150, 420).heads(2, 1).mask(RUNS).spoilHidden().backward(),
            dense(2, 150, 270).type(BF16).bias(lowest).left(40).backward(),
            dense(1, 140, 300).causal().ranges(RangeTable.of(2, "b1q")).mask(RUNS).backward(),
            dense(1, 70, 200).type(FP32).size(12).bias(RUNS).causal().biasGradient(),
            new Problem(ragged(130, 0, 9), padded(7, 300, 5, 260))
                .mask(RUNS.axes("11qk"))
                .backward(),
            decoding(1, paged(16, 900, 0, 240)).heads(4, 2).mask(RUNS.axes("b11k")).spoilHidden(),
            decoding(40, paged(16, 300)).bias(RUNS).probabilities(PACKED));
    problems.forEach(Problem::preparedMask);
    return Rig.tests(Target.devices(), problems);
  }

  /** So what it held before cannot end the JVM either. */
  @OnEveryDevice
  void noiseInItsPlaceIsSurvivedAndWrittenOver(Target target) {
    Workload workload = new Workload(dense(2, 150, 420).mask(RUNS).bias(RUNS.axes("11qk")));
    try (DeviceStream stream = target.open()) {
      AttentionInputs inputs = new Rig(stream, workload).inputs;
      Attention attention = Attention.full();
      Tensor prepared = attention.prepareMask(stream, inputs);
      byte[] noise = new byte[(int) prepared.elements()];
      new Random(1).nextBytes(noise);
      attention
          .forward(
              stream,
              inputs.preparedMask(
                  prepared.copyFrom(ByteBuffer.wrap(noise).order(ByteOrder.LITTLE_ENDIAN))))
          .close();

      attention.prepareMask(stream, inputs, prepared);

      AttentionResult result = attention.forward(stream, inputs.preparedMask(prepared));
      Comparison.verify(workload, result);
    }
  }

  @OnEveryDevice
  void refusesWhatWasNotPreparedForTheCall(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 1, 200, 2, 64);
      AttentionInputs plain = AttentionInputs.of(x, x, x);
      AttentionInputs masked = plain.mask(stream.tensor(BOOL, 1, 1, 200, 200));
      Attention attention = Attention.full();
      Tensor prepared = attention.prepareMask(stream, masked);
      assertThat(prepared.type()).isEqualTo(UINT8);
      Tensor longer = stream.tensor(UINT8, prepared.elements() + 256);

      for (AttentionInputs inputs : List.of(plain, masked)) {
        assertThatIllegalArgumentException()
            .isThrownBy(() -> attention.explain(stream, inputs.preparedMask(longer)))
            .withMessageContainingAll("prepared_mask", "as prepared for this call");
      }
      assertThatIllegalArgumentException()
          .isThrownBy(() -> attention.prepareMask(stream, plain))
          .withMessageContaining("mask, bias and ranges are all missing");
    }
  }
}
