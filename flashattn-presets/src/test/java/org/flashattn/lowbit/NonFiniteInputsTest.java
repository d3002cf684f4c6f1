package org.flashattn.lowbit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;

import java.util.List;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerResult;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Sharing;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload.Input;
import org.junit.jupiter.api.Tag;

/**
 * Quantising never makes an ordinary number of a NaN or an infinity, or spoils another sequence.
 */
@Tag("kernels")
class NonFiniteInputsTest {
  private static final float[] BAD = {Float.NaN, Float.POSITIVE_INFINITY, Float.NEGATIVE_INFINITY};

  // Where the bad number is, in the second head of the second sequence.
  private static final int TOKEN = 77;
  private static final int CHANNEL = 37;

  @OnEveryTarget
  void inTheQuantiser(Target target) {
    int turn = 0;
    for (Sharing sharing :
        List.of(Sharing.TENSOR, Sharing.HEAD, Sharing.CHANNEL, Sharing.blocks(64))) {
      for (DataType codes : List.of(INT8, E4M3, E5M2)) {
        for (float bad : BAD) {
          DataType type = List.of(BF16, FP16, FP32, BF16).get(turn % 4);
          Problem problem = Problem.dense(2, 1, turn % 5 == 0 ? 3000 : 140).type(type);
          problem.edit(bad + " in k", data -> spoil(data.k, bad));
          quantise(target, problem, codes, sharing, turn++ % 7 < 2);
        }
      }
    }
  }

  @OnEveryDevice
  void underAPrecision(Target target) {
    for (Precision precision : List.of(Precision.INT8, Precision.FP8)) {
      attend(target, precision, rig -> rig.call.run());
    }
  }

  @OnEveryDevice
  void inAttentionOverTheQuantisersResults(Target target) {
    for (DataType codes : List.of(INT8, E4M3)) {
      attend(
          target,
          Precision.EXACT,
          rig -> {
            QuantizerResult q = Quantizer.perBlock(codes, 64).quantize(rig.stream, rig.q);
            QuantizerResult k = Quantizer.perBlock(codes, 64).quantize(rig.stream, rig.k);
            QuantizerResult v = Quantizer.perChannel(codes).quantize(rig.stream, rig.v);
            AttentionInputs inputs =
                AttentionInputs.of(q.codes(), k.codes(), v.codes())
                    .queryQuantization(q.quantization())
                    .keyQuantization(k.quantization())
                    .valueQuantization(v.quantization());
            Attention.full().scaleBlock(64).forward(rig.stream, inputs, rig.result);
          });
    }
  }

  private static int placeIn(Input input) {
    return input.at(1, TOKEN, 1) + CHANNEL;
  }

  private static void spoil(Input input, float bad) {
    input.data[placeIn(input)] = bad;
  }

  private static void quantise(
      Target target, Problem problem, DataType type, Sharing sharing, boolean centered) {
    Quantizer plain = sharing.quantizer(type);
    Quantizer quantizer = centered ? plain.centered() : plain;
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Input input = rig.workload.k;
      QuantizerResult result = quantizer.quantize(stream, rig.k);
      float[] scales = result.quantization().scale().toFloatArray();
      float[] numbers = Numbers.format(type).decode(Placed.bytesOf(result.codes()));
      String context = quantizer + " of " + problem;
      sharing.forEach(
          input,
          (at, n) -> {
            numbers[at] *= scales[n];
            if (at == placeIn(input) && type == INT8) {
              assertThat(scales[n]).as("the scale, %s", context).isNaN();
            }
          });
      assertThat(Float.isFinite(numbers[placeIn(input)])).as("is finite, %s", context).isFalse();
      if (!sharing.equals(Sharing.TENSOR)) {
        requireFiniteFirstSequence(numbers, context);
      }
    }
  }

  /** With a bad number in each of q, k and v in turn. Its own place in the output depends on it. */
  private static void attend(Target target, Precision precision, Consumer<Rig> call) {
    for (String name : List.of("q", "k", "v")) {
      for (float bad : BAD) {
        Problem problem = Problem.dense(2, 140, 140).size(128).precisionAtAnyLength(precision);
        problem.edit(
            bad + " in " + name,
            data -> {
              // An infinite key then has a score of +infinity, which does not merely hide it.
              spoil(data.q, Math.copySign(1, bad));
              spoil(name.equals("q") ? data.q : name.equals("k") ? data.k : data.v, bad);
            });
        try (DeviceStream stream = target.open()) {
          Rig rig = new Rig(stream, problem);
          call.accept(rig);
          float[] out = rig.output();
          assertThat(Float.isFinite(out[placeIn(rig.workload.q)]))
              .as("is finite, %s", rig)
              .isFalse();
          requireFiniteFirstSequence(out, rig.toString());
        }
      }
    }
  }

  private static void requireFiniteFirstSequence(float[] numbers, String context) {
    assertThat(IntStream.range(0, numbers.length / 2).allMatch(i -> Float.isFinite(numbers[i])))
        .as("the first sequence is finite, %s", context)
        .isTrue();
  }
}
