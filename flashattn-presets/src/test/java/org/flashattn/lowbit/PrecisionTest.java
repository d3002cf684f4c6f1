package org.flashattn.lowbit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.nullArgument;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.fixtures.Approximation;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;

/** Attention that may trade accuracy for speed, against its inputs as they are given. */
@Tag("kernels")
class PrecisionTest {
  private static final List<Precision> EIGHT_BIT = List.of(Precision.INT8, Precision.FP8);
  private static final List<Precision> INEXACT =
      List.of(Precision.FP16, Precision.INT8, Precision.FP8);

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> fp32RoundedToBf16() {
    for (Problem problem :
        List.of(
            dense(2, 260, 300).causal(),
            dense(1, 140, 300).sizes(100, 36).sinks(1, -2).statistics(),
            dense(1, 140, 300).mask(Table.RUNS).bias(Table.NOISE).spoilHidden(),
            new Problem(padded(9, 140, 1, 0), padded(20, 300, 0, 129)),
            new Problem(ragged(400, 0, 1).withSpare(2), ragged(700, 9, 70).withSpare(3)).causal(),
            Problem.decoding(140, Side.paged(16, 300, 150)),
            Problem.decoding(140, Side.paged(16, 300, 150)).narrowCache(BF16, BF16),
            Problem.decoding(1, Side.paged(16, 300, 150)))) {
      problems.add(problem.type(FP32).heads(2, 1).precision(Precision.BF16));
    }
    return Rig.tests(Target.hardware(), problems);
  }

  @TestFactory
  Stream<DynamicTest> formsAndSizes() {
    for (Precision precision : INEXACT) {
      for (int size : new int[] {precision == Precision.FP16 ? 64 : 112, 128, 256}) {
        for (Problem problem :
            List.of(
                dense(1, 260, 1100).causal().left(700),
                new Problem(Side.dense(3, 140), padded(20, 300, 0, 129)).withoutLse(),
                new Problem(padded(9, 140, 1, 0), Side.dense(3, 200)),
                new Problem(ragged(300, 0, 1, 140).withSpare(2), ragged(400, 9, 70, 0).withSpare(3))
                    .causal()
                    .statistics())) {
          DataType type = precision == Precision.FP16 || problems.size() % 2 == 0 ? FP16 : BF16;
          problems.add(
              problem.type(type).heads(2, 1).size(size).precisionAtAnyLength(precision).tuned());
        }
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  /** The means would swamp the keys' codes, and once subtracted must come back in the scores. */
  @TestFactory
  Stream<DynamicTest> keysWithLargeChannelMeans() {
    for (Precision precision : EIGHT_BIT) {
      for (Problem problem :
          List.of(
              dense(2, 200, 300),
              dense(1, 200, 300).scale(-0.125).sinks(4, -6, 15),
              new Problem(ragged(200, 150, 140), ragged(300, 40, 0)).causal().sinks(2, 9))) {
        problem.size(128).heads(4, 2).statistics().edit("large means", PrecisionTest::addMeans);
        problems.add(problem.precisionAtAnyLength(precision).tuned());
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  /** Their scales come from a sample of the tokens, which has neither of these. */
  @TestFactory
  Stream<DynamicTest> valuesFarBeyondTheOthers() {
    for (int size : new int[] {128, 256}) {
      for (float others : new float[] {0, 1e-3f}) {
        Problem problem = dense(2, 70, 700).heads(2, 2).size(size);
        problem.edit(
            "two tokens, and " + others + " times the rest",
            data ->
                data.v.edit(
                    (x, at, token, head) -> {
                      for (int c = 0; c < size && head == 1 && token != 5 && token != 6; c++) {
                        x[at + c] *= others;
                      }
                    }));
        problems.add(problem.precisionAtAnyLength(Precision.INT8).tuned());
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @OnEveryDevice
  void aCallThatIsTooShortToGainIsExact(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(2, 300, 300).size(128).precision(Precision.FP8));
      assertThat(Approximation.of(rig)).as("the inexactness of %s", rig).isNull();
      rig.runAndVerify();
    }
  }

  @TestFactory
  Stream<DynamicTest> fp16SumsNeitherOverflowNorStall() {
    for (int size : new int[] {64, 128}) {
      problems.add(
          dense(1, 130, 1 << 15)
              .type(FP16)
              .heads(1, 1)
              .size(size)
              .precision(Precision.FP16)
              .rowError(0.005)
              .edit(
                  "even weights on values of 3",
                  data -> {
                    data.q.multiply(0.1f);
                    data.v.fill(3);
                  }));
    }
    return Rig.tests(Target.devices(), problems);
  }

  @OnEveryDevice
  void callsThatTheEightBitKernelDoesNotTakeAreExact(Target target) {
    for (Precision precision : EIGHT_BIT) {
      for (Problem problem :
          List.of(
              Problem.decoding(1, paged(16, 330, 5)).heads(8, 2).size(128),
              new Problem(ragged(140, 1), paged(16, 150, 40)).causal().size(128),
              dense(1, 140, 150).size(128).featured(),
              dense(1, 140, 150).size(64),
              dense(1, 140, 150).size(120),
              dense(1, 140, 150).size(128).cache(DataType.E4M3, CacheFormat.Per.HEAD))) {
        try (DeviceStream stream = target.open()) {
          Rig rig = new Rig(stream, problem.precisionAtAnyLength(precision));
          assertThat(Approximation.of(rig)).as("the inexactness of %s", rig).isNull();
          rig.runAndVerify();
        }
      }
    }
  }

  @OnEveryDevice
  void isRefusedForOtherTypesAndInBackward(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig wide = new Rig(stream, dense(1, 8, 8).type(FP32));
      Rig narrow = new Rig(stream, dense(1, 8, 8).eightBit(EightBit.FP8));
      Rig half = new Rig(stream, dense(1, 8, 8).type(FP16));
      for (Precision precision : INEXACT) {
        Attention attention = Attention.full().precision(precision);
        badArgument(() -> attention.forward(stream, wide.inputs), "precision", "fp32");
        badArgument(() -> attention.forward(stream, narrow.inputs), "precision", "e4m3");
        badArgument(
            () -> attention.backward(stream, half.inputs, half.result, half.result),
            "precision",
            "backward");
      }
      Attention exact = Attention.full().precision(Precision.EXACT);
      Comparison.verify(wide.workload, exact.forward(stream, wide.inputs));
    }
  }

  @Test
  void exactIsTheDefault() {
    Attention fast = Attention.causal().precision(Precision.INT8);
    assertThat(fast).hasToString("causal, precision=INT8").isNotEqualTo(Attention.causal());
    assertThat(fast.precision(Precision.EXACT)).isEqualTo(Attention.causal());
    nullArgument(() -> fast.precision(null), "precision");
  }

  private static void addMeans(Workload data) {
    data.k.edit(
        (x, at, token, head) -> {
          for (int c = 0; c < data.k.channels; c++) {
            x[at + c] += (float) (12 * Math.sin(c + 2 * head));
          }
        });
  }
}
