package org.flashattn.lowbit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.RandomProblems.pick;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntPredicate;
import java.util.function.IntToDoubleFunction;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.QuantizerResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Approximation;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Mismatches;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Sharing;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;

/** The quantiser, against its definition. */
@Tag("kernels")
class QuantizerTest {
  private static final List<DataType> INPUTS = List.of(BF16, FP16, FP32);
  private static final List<DataType> CODES = List.of(INT8, E4M3, E5M2);
  private static final List<Sharing> SHARINGS =
      List.of(
          Sharing.TENSOR, Sharing.HEAD, Sharing.CHANNEL, Sharing.blocks(64), Sharing.blocks(192));

  @OnEveryDevice
  @Tag("racecheck")
  void everySharingInEveryForm(Target target) {
    SplittableRandom random = new SplittableRandom(1);
    for (Side side :
        List.of(Side.dense(2, 200), padded(5, 193, 0, 64), ragged(1, 0, 260, 65).withSpare(3))) {
      for (Sharing sharing : SHARINGS) {
        for (DataType type : CODES) {
          Arrangement layout =
              pick(random, random.nextBoolean() ? Arrangement.ALIGNED : Arrangement.WRITABLE);
          Problem problem =
              keys(side, pick(random, List.of(64, 128, 256, 80, 7)))
                  .type(pick(random, INPUTS))
                  .arranged(layout, layout, layout, layout);
          check(target, problem, type, sharing, random.nextBoolean());
        }
      }
    }
  }

  @OnEveryDevice
  void randomProblems(Target target) {
    for (int seed = 0; seed < RandomProblems.SEEDS / 5; seed++) {
      SplittableRandom random = new SplittableRandom(seed + (11L << 32));
      Arrangement layout = pick(random, Arrangement.WRITABLE);
      int heads = random.nextInt(1, 6);
      int size = random.nextInt(1, 20) * pick(random, List.of(1, 8));
      Problem problem =
          keys(RandomProblems.drawLengths(random).keys, size)
              .heads(heads, heads)
              .type(pick(random, INPUTS))
              .arranged(layout, layout, layout, layout);
      check(target, problem, pick(random, CODES), pick(random, SHARINGS), random.nextBoolean());
    }
  }

  @OnEveryDevice
  void longWideEmptyAndZeroTensors(Target target) {
    for (Sharing sharing : SHARINGS) {
      check(target, keys(ragged(5000, 3), 32), INT8, sharing, true);
      check(target, keys(Side.dense(1, 9), 576), E4M3, sharing, true);
      check(target, keys(Side.dense(2, 0), 64), E4M3, sharing, true);
      check(
          target,
          keys(Side.dense(1, 70), 64).edit("zeros", data -> data.k.fill(0)),
          E5M2,
          sharing,
          false);
    }
  }

  @OnEveryDevice
  void itsResultsFitAttention(Target target) {
    Problem problem = new Problem(ragged(200, 70), ragged(300, 129)).causal();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Quantizer blocks = Quantizer.perBlock(INT8, 128);
      QuantizerResult q =
          blocks.quantize(stream, QuantizerInputs.of(rig.q).offsets(rig.queryOffsets));
      QuantizerResult k =
          blocks.centered().quantize(stream, QuantizerInputs.of(rig.k).offsets(rig.keyExtents));
      QuantizerResult v =
          Quantizer.perChannel(E4M3)
              .quantize(stream, QuantizerInputs.of(rig.v).offsets(rig.keyExtents));
      assertThat(k.mean().shape()).containsExactly(2, 1, 2, 64);
      badState(q::mean, "mean");
      AttentionInputs inputs =
          rig.inputsWith(q.codes(), k.codes(), v.codes())
              .queryQuantization(q.quantization())
              .keyQuantization(k.quantization())
              .valueQuantization(v.quantization());
      problem.attention().scaleBlock(128).forward(stream, inputs, rig.result);
      new Approximation(0.05, 0).output(rig.workload, rig.output(), rig.toString());
    }
  }

  @OnEveryDevice
  void badOffsetsLengthsAndBlocksAreReported(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 2, 200, 1, 64).copyFrom(new float[2 * 200 * 64]);
      QuantizerInputs flat = QuantizerInputs.of(x.select(0, 0));
      Quantizer blocks = Quantizer.perBlock(INT8, 64);
      for (int bad : new int[] {201, -1, Integer.MAX_VALUE, Integer.MIN_VALUE}) {
        for (Quantizer quantizer : List.of(blocks, Quantizer.perTensor(E4M3).centered())) {
          badData(
              stream,
              () ->
                  quantizer.quantize(
                      stream, QuantizerInputs.of(x).lengths(Rig.ints(stream, 9, bad))),
              "lengths",
              "sequence 1");
          badData(
              stream,
              () -> quantizer.quantize(stream, flat.offsets(Rig.ints(stream, 0, 9, bad))),
              "offsets",
              "sequence 1");
        }
      }
      QuantizerResult few =
          QuantizerResult.of(stream.tensor(INT8, 200, 1, 64), stream.tensor(FP32, 2, 2, 1, 1));
      badData(
          stream,
          () -> blocks.quantize(stream, flat.offsets(Rig.ints(stream, 0, 9, 200)), few),
          "too few blocks");
    }
  }

  @OnEveryDevice
  void badArgumentsAreRefusedAndLeakNothing(Target target) {
    badArgument(() -> Quantizer.perHead(DataType.UINT8), "type is UINT8");
    badArgument(() -> Quantizer.perBlock(INT8, 100), "tokens is 100");
    try (DeviceStream stream = target.open()) {
      Quantizer heads = Quantizer.perHead(INT8);
      Tensor x = stream.tensor(BF16, 2, 200, 3, 16);
      Tensor codes = stream.tensor(INT8, x.shape());
      Tensor scale = stream.tensor(FP32, 2, 1, 3, 1);
      QuantizerInputs inputs = QuantizerInputs.of(x);
      QuantizerResult into = QuantizerResult.of(codes, scale);
      QuantizerResult withMean = into.withMean(stream.tensor(FP32, 2, 1, 3, 16));
      long allocated = stream.allocatedBytes();
      badArgument(() -> heads.quantize(stream, codes), "input", "int8");
      Tensor empty = x.slice(0, 0, 1).slice(1, 0, 0).broadcast(1_000_000_000, 0, 3, 16);
      badArgument(() -> Quantizer.perTensor(INT8).quantize(stream, empty), "heads in all", "2^29");
      badArgument(() -> heads.quantize(stream, x.select(0, 0)), "input", "offsets");
      badArgument(() -> heads.quantize(stream, inputs.lengths(scale)), "lengths");
      badArgument(() -> heads.quantize(stream, inputs, withMean), "mean");
      badArgument(() -> heads.centered().quantize(stream, inputs, into), "mean");
      badArgument(() -> Quantizer.perHead(E4M3).quantize(stream, inputs, into), "codes", "E4M3");
      badArgument(
          () -> Quantizer.perTensor(INT8).quantize(stream, inputs, into), "scale", "per tensor");
      badArgument(
          () -> Quantizer.perBlock(INT8, 64).quantize(stream, inputs, into), "scale", "4 blocks");
      badArgument(
          () -> heads.quantize(stream, inputs, QuantizerResult.of(codes.slice(1, 0, 9), scale)),
          "codes");
      assertThat(stream.allocatedBytes()).isEqualTo(allocated);
    }
  }

  /**
   * A problem whose keys are to be quantised. Their size varies by token, and their mean by head.
   */
  private static Problem keys(Side side, int size) {
    return new Problem(Side.dense(side.lengths().length, 1), side)
        .sizes(size, 1)
        .edit(
            "uneven",
            data ->
                data.k.edit(
                    (x, at, token, head) -> {
                      for (int c = 0; c < size; c++) {
                        x[at + c] =
                            x[at + c] * (float) (1 + token / 64 % 3) + (float) (head * (c % 5));
                      }
                    }));
  }

  private static void check(
      Target target, Problem problem, DataType type, Sharing sharing, boolean centered) {
    Workload.Input input = new Workload(problem).k;
    Quantizer quantizer = centered ? sharing.quantizer(type).centered() : sharing.quantizer(type);
    String context = quantizer + " of the keys of " + problem;
    Side side = problem.keys;
    Arrangement layout = problem.arrangements.get(1);
    try (DeviceStream stream = target.open()) {
      QuantizerInputs plain =
          QuantizerInputs.of(
              new Placed(stream, problem.type, input.shape, layout)
                  .fill(input.data)
                  .view(side.isRagged()));
      QuantizerInputs inputs =
          switch (side.form()) {
            case RAGGED -> plain.offsets(Rig.ints(stream, input.starts));
            case PADDED -> plain.lengths(Rig.ints(stream, input.lengths));
            default -> plain;
          };
      Placed codes =
          new Placed(stream, type, input.shape, layout).fill(new byte[input.data.length]);
      IntPredicate owned = row -> !Float.isNaN(input.data[row * input.channels]);
      byte[] around = codes.bytesWithout(owned);
      Placed scales = new Placed(stream, FP32, sharing.shape(input), layout);
      Placed means = new Placed(stream, FP32, Sharing.CHANNEL.shape(input), layout);
      scales.poison();
      means.poison();
      QuantizerResult into = QuantizerResult.of(codes.view(side.isRagged()), scales.view(false));
      quantizer.prepare(stream, inputs, centered ? into.withMean(means.view(false)) : into).run();

      float[] numbers = centered ? subtract(input, means.read(context), context) : input.data;
      float[] scale = scales.read(context);
      checkScales(input, numbers, type, sharing, scale, context);
      float[] actual = Numbers.format(type).decode(Placed.bytesOf(into.codes()));
      Mismatches wrong = new Mismatches("codes", "element");
      sharing.forEach(
          input,
          (at, n) -> {
            // Next to a tie, the rounding of the quotient may decide.
            float quotient = numbers[at] / scale[n];
            float code = Numbers.round(quotient * 0.999999f, type);
            if (actual[at] != code && actual[at] != Numbers.round(quotient * 1.000001f, type)) {
              wrong.add(actual[at], code, 0, at);
            }
          });
      wrong.requireNone(context);
      assertArrayEquals(around, codes.bytesWithout(owned), context + ": outside the sequences");
    }
  }

  /** Checks the means, and returns the input less them. */
  private static float[] subtract(Workload.Input input, float[] means, String context) {
    float[] numbers = input.data.clone();
    double[] expected = new double[means.length];
    int perSequence = input.heads * input.channels;
    Sharing.CHANNEL.forEach(
        input,
        (at, n) -> {
          expected[n] += (double) numbers[at] / input.lengths[n / perSequence];
          numbers[at] -= means[n];
        });
    requireClose("mean", means, expected, n -> 3e-5, context);
    return numbers;
  }

  private static void checkScales(
      Workload.Input input,
      float[] numbers,
      DataType type,
      Sharing sharing,
      float[] scales,
      String context) {
    double[] largest = new double[scales.length];
    sharing.forEach(input, (at, n) -> largest[n] = Math.max(largest[n], Math.abs(numbers[at])));
    double[] expected =
        Arrays.stream(largest).map(x -> x == 0 ? 1 : x / Numbers.format(type).highest()).toArray();
    requireClose("scale", scales, expected, n -> 1e-6 * expected[n], context);
  }

  private static void requireClose(
      String name, float[] actual, double[] expected, IntToDoubleFunction bound, String context) {
    Mismatches wrong = new Mismatches(name, "element");
    for (int n = 0; n < actual.length; n++) {
      if (Mismatches.isOff(actual[n], expected[n], bound.applyAsDouble(n))) {
        wrong.add(actual[n], expected[n], bound.applyAsDouble(n), n);
      }
    }
    wrong.requireNone(context);
  }
}
