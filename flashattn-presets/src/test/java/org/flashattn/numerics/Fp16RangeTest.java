package org.flashattn.numerics;

import static org.flashattn.DataType.FP16;
import static org.flashattn.fixtures.Problem.dense;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.Precision;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Inputs and results that fp16 holds, with numbers between them that it does not. */
@Tag("kernels")
class Fp16RangeTest {
  private final List<Problem> problems = new ArrayList<>();

  /** As under a scaled loss. The small q and k bring dq and dk back into range. */
  @TestFactory
  Stream<DynamicTest> theGradientsOfTheScoresPassItsLimit() {
    for (Supplier<Problem> problem : backwardKernels(4)) {
      problems.add(scaled(problem.get(), 0.05f, 8, 2048));
      problems.add(scaled(problem.get(), 0x1p-13f, 4000, 1000));
    }
    Variants.backward(problems);
    problems.add(scaled(regrouped(), 0x1p-13f, 4000, 2000).backward());
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> onlyTheirProductsWithALargeScalePassIt() {
    for (Supplier<Problem> problem : backwardKernels(4)) {
      problems.add(scaled(problem.get().scale(0x1p15), 0x1p-10f, 1, 4).backward());
    }
    problems.add(scaled(regrouped().scale(0x1p15), 0x1p-10f, 8, 8).backward());
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> theyVanishInItBeforeALargeScale() {
    for (Supplier<Problem> problem : backwardKernels(130)) {
      problems.add(scaled(problem.get().scale(0x1p13), 0x1p-8f, 0x1p-8f, 0x1p-12f).backward());
    }
    problems.add(scaled(regrouped().scale(0x1p13), 0x1p-8f, 0x1p-8f, 0x1p-12f).backward());
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> productsThatAreSummedInItPassItsLimit() {
    for (int size : new int[] {64, 128, 256}) {
      Supplier<Problem> problem =
          () -> dense(1, 140, 300).heads(2, 1).type(FP16).size(size).precision(Precision.FP16);
      problems.add(scaled(problem.get().scale(0x1p-14 / Math.sqrt(size)), 128, 1, 1));
      problems.add(HugeScores.unequal(problem.get().scale(0.125).causal(), 0x1.4p13));
      problems.add(HugeScores.equal(problem.get().scale(0.125), -0x1.4p13));
      problems.add(
          problem.get().edit("partial sums of 131,072", Fp16RangeTest::addTermsThatCancel));
    }
    return Rig.tests(Target.devices(), problems);
  }

  /**
   * Problems for the plain tuned kernels, the featured ones, those for few keys and wide heads, and
   * the general one.
   */
  private static List<Supplier<Problem>> backwardKernels(int keys) {
    List<Supplier<Problem>> kernels = new ArrayList<>();
    for (int size : new int[] {64, 128, 256}) {
      Supplier<Problem> plain = () -> dense(1, 100, keys).type(FP16).size(size).tuned();
      kernels.add(plain);
      kernels.add(() -> plain.get().softcap(30).bias(Table.NOISE).dropout(0.1).sinks(0));
    }
    kernels.add(() -> dense(1, 100, Math.min(keys, 100)).type(FP16).dropout(0.1).tuned());
    kernels.add(() -> dense(1, 100, keys).type(FP16).size(264));
    kernels.add(() -> dense(1, 100, keys).type(FP16).sizes(264, 20).alibi());
    return kernels;
  }

  private static Problem regrouped() {
    return dense(1, 40, 600).type(FP16).blocks(Blocks.shortLists(64));
  }

  private static Problem scaled(Problem problem, float queriesAndKeys, float values, float dOut) {
    return problem.edit(
        "q and k times %s, v times %s, d_out times %s".formatted(queriesAndKeys, values, dOut),
        data -> {
          List.of(data.q, data.k).forEach(input -> input.multiply(queriesAndKeys));
          data.v.multiply(values);
          if (data.dOut != null) {
            data.dOut.multiply(dOut);
          }
        });
  }

  /** In some rows. A tensor core takes 16 channels at a time. */
  private static void addTermsThatCancel(Workload data) {
    data.q.edit((q, at, query, head) -> Arrays.fill(q, at, at + 32, query % 7 == 0 ? 64 : 0));
    data.k.edit(
        (k, at, key, head) -> {
          float term = key % 2 == 0 ? 128 : -128;
          Arrays.fill(k, at, at + 16, term);
          Arrays.fill(k, at + 16, at + 32, -term);
        });
  }
}
