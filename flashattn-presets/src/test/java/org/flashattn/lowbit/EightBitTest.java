package org.flashattn.lowbit;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.INT8;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Sharing;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** 8-bit attention, against the numbers that its codes stand for. */
@Tag("kernels")
class EightBitTest {
  private static final int[] SIZES = {64, 128, 256};

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> everyPairingOfTypes() {
    DataType[][] pairs = {{E4M3, E4M3}, {E4M3, E5M2}, {E5M2, E4M3}, {E5M2, E5M2}, {INT8, INT8}};
    for (DataType[] pair : pairs) {
      for (DataType v : List.of(E4M3, E5M2, INT8)) {
        for (int size : SIZES) {
          tuned(dense(1, 40, 270).heads(1, 1).size(size), EightBit.of(pair[0], pair[1], v));
        }
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> headSizesThatRoundUp() {
    for (int size : new int[] {16, 32, 48, 80, 112, 144, 192, 240}) {
      tuned(dense(1, 70, 200).sizes(size, size).causal(), next().inBlocks(64));
    }
    tuned(dense(1, 70, 200).sizes(192, 128), next());
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> lengthsAroundTheTiles() {
    int[] small = around(64, 128, 192, 256);
    int[] large = around(512, 1024);
    for (int size : SIZES) {
      for (boolean causal : new boolean[] {false, true}) {
        for (int[] lengths : List.of(small, large)) {
          Problem problem = new Problem(ragged(lengths), ragged(lengths));
          tuned(problem.heads(1, 1).size(size).causal(causal), next());
        }
      }
      tuned(dense(1, 200, 4500).heads(1, 1).size(size), next().inBlocks(128));
      tuned(dense(1, 2600, 2600).heads(1, 1).size(size).causal(), next());
      tuned(dense(2, 1, 1).size(size), next());
    }
    return onEachDevice();
  }

  /** Each block of the GPU's grid then takes several tiles in turn, of differing lengths. */
  @TestFactory
  Stream<DynamicTest> moreTilesThanMultiprocessors() {
    int[] queries = IntStream.range(0, 50).map(b -> b % 7 == 0 ? 0 : 1 + b * 5 % 23).toArray();
    int[] keys = IntStream.range(0, 50).map(b -> b % 9 == 0 ? 0 : b * 97 % 700).toArray();
    for (int size : SIZES) {
      tuned(dense(5, 20, 300).heads(60, 3).size(size), next());
      tuned(
          new Problem(ragged(queries), ragged(keys)).heads(8, 1).size(size).causal(),
          next().inBlocks(64));
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> formsOfBatches() {
    for (int size : SIZES) {
      Side queries = ragged(150, 0, 1, 70, 9).withSpare(3);
      for (Problem problem :
          List.of(
              new Problem(Side.dense(4, 70), padded(50, 1, 130, 0, 257)),
              new Problem(queries, ragged(300, 40, 129, 0, 3).withSpare(5)).causal(),
              new Problem(queries, padded(0, 300, 40, 129, 0, 3)),
              new Problem(Side.dense(3, 40), ragged(7, 0, 260)))) {
        tuned(problem.heads(2, 1).size(size).statistics(), next().inBlocks(64));
      }
    }
    problems.add(dense(2, 5, 0).eightBit(next()));
    for (Arrangement layout : Arrangement.ALIGNED) {
      tuned(dense(2, 70, 150).arranged(layout, layout, layout, layout), next());
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> bandsGroupsAndSinks() {
    for (int size : SIZES) {
      for (Problem problem :
          List.of(
              dense(1, 300, 700).causal().left(130),
              dense(1, 260, 900).left(200).right(17).withoutLse(),
              dense(1, 300, 620).causal().chunk(192),
              dense(1, 200, 200).chunk(50).statistics(),
              dense(1, 300, 70).causal().sinks(3).statistics(),
              dense(1, 200, 260).causal().diagonal(-150).statistics())) {
        tuned(problem.heads(1, 1).size(size), next().inBlocks(128));
      }
      float[] sinks = {2, -3, 9, Float.NEGATIVE_INFINITY};
      tuned(dense(2, 50, 150).heads(14, 2).size(size).causal().sinks(sinks).statistics(), next());
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> overPages() {
    for (int size : SIZES) {
      for (Problem problem :
          List.of(
              Problem.decoding(1, paged(16, 330, 0, 5)).heads(8, 2),
              new Problem(ragged(70, 1, 0, 200), paged(37, 150, 40, 3, 900)).causal().left(190),
              Problem.decoding(200, paged(1, 200, 1300)).heads(2, 1).causal().statistics())) {
        tuned(problem.size(size), next().inBlocks(64).withSigns());
      }
    }
    return onEachDevice();
  }

  /** Some blocks are whole tiles, and the others split them. */
  @TestFactory
  Stream<DynamicTest> overBlocks() {
    for (int size : SIZES) {
      for (Blocks blocks :
          List.of(
              Blocks.mask(128, 128),
              Blocks.lists(192, 128),
              Blocks.lists(256, 64),
              Blocks.mask(16, 192),
              Blocks.shortLists(64))) {
        Problem problem = new Problem(ragged(400, 0, 70), ragged(1500, 9, 129)).heads(2, 1);
        tuned(
            problem.size(size).causal(problems.size() % 2 == 0).blocks(blocks),
            next().inBlocks(64));
      }
      tuned(
          Problem.decoding(300, paged(16, 900)).size(size).left(400).blocks(Blocks.mask(128, 128)),
          next());
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> everyShapeOfScales() {
    for (int axes = 0; axes < 8; axes++) {
      boolean sequences = (axes & 1) != 0;
      boolean heads = (axes & 2) != 0;
      boolean more = (axes & 4) != 0;
      Sharing q = new Sharing(sequences, more ? 64 : 0, heads, false);
      Sharing k = new Sharing(heads, more ? 0 : 64, sequences, false);
      Sharing v = new Sharing(sequences, 0, heads, more);
      tuned(dense(2, 140, 200).heads(4, 2), next().scaled(q, k, v));
    }
    for (EightBit format : EightBit.USUAL) {
      tuned(dense(2, 70, 200), format.scaled(Sharing.TENSOR, Sharing.TENSOR, Sharing.TENSOR));
      tuned(dense(2, 70, 200), format.scaled());
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> blocksOfScalesOfAnySign() {
    for (int size : SIZES) {
      for (int block : new int[] {64, 128, 192}) {
        Problem problem = new Problem(ragged(400, 70), ragged(600, 129)).heads(2, 1).size(size);
        tuned(problem.causal().statistics(), next().inBlocks(block).withSigns());
      }
      for (double scale : new double[] {-0.1, 0}) {
        tuned(dense(2, 70, 200).size(size).causal().scale(scale).statistics(), next().withSigns());
      }
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> hugeLogits() {
    for (EightBit format : EightBit.USUAL) {
      tuned(dense(1, 70, 700).scale(2), format.inBlocks(64));
      tuned(
          dense(1, 3, 200)
              .size(128)
              .edit(
                  "all scores near -46,000",
                  data -> {
                    data.q.fill(64);
                    data.k.fill(-64);
                  }),
          format);
      for (int sign : new int[] {1, -1}) {
        Problem problem = dense(1, 70, 1500).heads(1, 1);
        tuned(
            problem.edit(
                "scores climbing to " + 100 * sign,
                data -> {
                  setFirstChannel(data.q, token -> 25);
                  setFirstChannel(data.k, token -> sign * 32.0 * token / 1500);
                }),
            format);
      }
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> whatOnlyTheGeneralKernelTakes() {
    Arrangement odd = Arrangement.EVERY_OTHER_CHANNEL;
    Arrangement shifted = Arrangement.SHIFTED_ONE_ELEMENT;
    for (EightBit format : List.of(EightBit.of(E5M2, E4M3, INT8), EightBit.INT8)) {
      for (Problem problem :
          List.of(
              dense(2, 70, 150).featured().statistics(),
              dense(1, 70, 90).type(FP16).causal().probabilities(Arrangement.PACKED),
              dense(1, 70, 90).sizes(20, 7),
              dense(1, 9, 70).sizes(576, 512),
              dense(2, 70, 90).arranged(odd, shifted, odd, shifted))) {
        problems.add(problem.eightBit(format.inBlocks(64).withSigns()));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** Values have a large mean, so that whatever a sum drops shows as a bias. */
  @TestFactory
  Stream<DynamicTest> theErrorDoesNotGrowWithTheLength() {
    problems.add(longSum(1 << 17, 64, 0.005).edit("flat weights", data -> data.q.fill(0)));
    // The tensor cores' sum of each interval falls short by the same share.
    for (int keys : new int[] {1 << 10, 1 << 17}) {
      problems.add(longSum(keys, 128, 0.008));
      problems.add(longSum(keys, 256, 0.02));
    }
    problems.add(
        longSum(1 << 17, 64, 0.01)
            .edit(
                "a first key of value 0, and a tail of e^-11 of its weight each",
                data -> {
                  data.q.multiply(0.5f);
                  setFirstChannel(data.q, token -> 8);
                  setFirstChannel(data.k, token -> token == 0 ? 11 : 0);
                  Arrays.fill(data.k.data, 1, data.k.channels, 0);
                  Arrays.fill(data.v.data, 0, data.v.channels, 0);
                }));
    return onEachDevice();
  }

  /**
   * Each of the others weighs e^-11 of it, which both e4m3 and the tensor cores' sums would lose.
   */
  @TestFactory
  Stream<DynamicTest> aHotKeyDoesNotSwampTheRest() {
    for (int size : SIZES) {
      for (int hot : new int[] {0, 70, 511, 512, 2100}) {
        Problem problem = longSum(4096, size, 0.01);
        problems.add(
            problem.edit(
                "key " + hot + " is hot, and has a quarter of the others' values",
                data -> {
                  data.q.fill(0);
                  setFirstChannel(data.q, token -> Math.sqrt(size));
                  setFirstChannel(data.k, token -> token == hot ? 11 : 0);
                  Arrays.fill(data.v.data, hot * size, (hot + 1) * size, 0.25f);
                }));
      }
    }
    return onEachDevice();
  }

  @TestFactory
  Stream<DynamicTest> norDoesARunOfWarmKeys() {
    for (int size : new int[] {128, 256}) {
      for (int run : new int[] {512, 576, 1024, 1088, 1600}) {
        problems.add(
            longSum(8192, size, size == 128 ? 0.02 : 0.04)
                .edit(
                    run + " keys lie 3.5 above the rest",
                    data -> {
                      data.q.multiply(0.5f);
                      setFirstChannel(data.q, token -> Math.sqrt(size) / 2);
                      setFirstChannel(data.k, token -> token < run ? 7 : 0);
                    }));
      }
    }
    return onEachDevice();
  }

  private static Problem longSum(int keys, int size, double rowError) {
    return dense(1, 4, keys)
        .heads(1, 1)
        .size(size)
        .type(FP16)
        .eightBit(EightBit.FP8)
        .tuned()
        .rowError(rowError)
        .edit(
            "values near 1",
            data ->
                data.v.edit(
                    (x, at, token, head) -> {
                      for (int c = 0; c < size; c++) {
                        x[at + c] = 1 + x[at + c] / 5;
                      }
                    }));
  }

  private static void setFirstChannel(Workload.Input input, IntToDoubleFunction ofToken) {
    input.edit((x, at, token, head) -> x[at] = (float) ofToken.applyAsDouble(token));
  }

  private static int[] around(int... lengths) {
    return IntStream.of(lengths).flatMap(n -> IntStream.of(n - 1, n, n + 1)).toArray();
  }

  /** The formats take turns, with another period than the sizes and the output's types. */
  private EightBit next() {
    return EightBit.USUAL.get(Integer.bitCount(problems.size()) % 2);
  }

  private void tuned(Problem problem, EightBit format) {
    problems.add(problem.type(problems.size() % 2 == 0 ? BF16 : FP16).eightBit(format).tuned());
  }

  private Stream<DynamicTest> onEachDevice() {
    return Rig.tests(Target.devices(), problems);
  }
}
