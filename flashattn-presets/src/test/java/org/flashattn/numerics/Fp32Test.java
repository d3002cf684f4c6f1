package org.flashattn.numerics;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.RUNS;
import static org.flashattn.fixtures.Table.farRows;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DeviceStream;
import org.flashattn.KernelId;
import org.flashattn.KernelId.Instructions;
import org.flashattn.KernelId.Kind;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * fp32 in the sizes that NVIDIA's tensor cores take. There each number is split into two of fp16,
 * whose range and precision must not show.
 */
@Tag("kernels")
class Fp32Test {
  private static final int[] SIZES = {32, 64, 128, 256};

  private final List<Problem> problems = new ArrayList<>();

  @OnEveryCudaGpu
  void takesTensorCores(Target target) {
    try (DeviceStream stream = target.open()) {
      for (int size = 8; size <= 256; size += 8) {
        Rig prompt = new Rig(stream, prompt(size).featured().backward());
        assertThat(prompt.call.plan().kernelIds()).containsExactly(onTensorCores(Kind.FORWARD));
        assertThat(new BackwardRig(prompt).call.plan().kernelIds())
            .containsExactly(onTensorCores(Kind.BACKWARD));
        assertThat(new Rig(stream, step(size).scoreOptions()).call.plan().kernelIds())
            .containsExactly(onTensorCores(Kind.DECODE));
      }
    }
  }

  @TestFactory
  Stream<DynamicTest> inEachSize() {
    for (int size : new int[] {8, 40, 72, 104, 136, 200, 256}) {
      problems.add(prompt(size).causal().backward());
      // Small calls take small tiles, unless they are batch invariant.
      problems.add(prompt(size).featured().batchInvariant());
      problems.add(prompt(size).sizes(size, 24).featured().lseGradient().backward());
      problems.add(step(size).sizes(24, size).scoreOptions().statistics());
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> inEachKindOfBatch() {
    for (int size : SIZES) {
      Stream.of(
              new Problem(ragged(130, 0, 1, 33), ragged(150, 5, 70, 0)).causal().backward(),
              new Problem(padded(3, 140, 9), padded(40, 65, 129)).left(20).right(3).backward(),
              dense(1, 150, 190).causal().chunk(48).dropout(0.2).backward(),
              new Problem(ragged(1, 140, 3), paged(16, 700, 150, 9)).causal().statistics(),
              decoding(70, paged(16, 1100, 80)).left(1000).alibi(),
              decoding(5, paged(7, 1100, 0, 40)).left(900).batchInvariant())
          .forEach(problem -> problems.add(problem.type(FP32).size(size).heads(4, 1)));
      problems.add(step(size).narrowCache(BF16, BF16).heads(20, 1));
      problems.add(step(size).narrowCache(FP16, FP16).sinks(1, -2));
      problems.add(prompt(size).narrowCache(BF16, FP16));
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> atAnyMagnitude() {
    for (int size : SIZES) {
      inEachKernel(size, it -> scaled(it, 2.5f, 2.5f, 1));
      inEachKernel(size, it -> scaled(it, 1e25f, 1e-25f, 1e-12f));
      inEachKernel(size, it -> scaled(it, 1e-20f, 1e20f, 1e10f));
      inEachKernel(size, it -> it.edit("tokens of all magnitudes", Fp32Test::spreadTokens));
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> withCoarseRows() {
    for (int size : SIZES) {
      inEachKernel(size, it -> HugeScores.byBias(it, farRows(-Float.MAX_VALUE)));
      inEachKernel(size, it -> HugeScores.unequal(it.causal(), HugeScores.VAST));
      problems.add(
          HugeScores.equal(prompt(size), -HugeScores.LARGE).probabilities(PACKED).backward());
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> withNanInHiddenKeys() {
    for (int size : SIZES) {
      inEachKernel(size, it -> it.mask(RUNS.axes("b11k")).spoilHidden());
      inEachKernel(size, it -> it.bias(RUNS).spoilHidden());
      inEachKernel(size, it -> it.ranges(RangeTable.of(2, "bhq")).spoilHidden());
    }
    return tests();
  }

  /** Tensor cores round towards zero, which over so many terms of one sign would add up. */
  @TestFactory
  Stream<DynamicTest> inLongSums() {
    Supplier<Problem> keys =
        () -> dense(1, 20, 20_000).type(FP32).heads(1, 1).size(32).batchInvariant();
    problems.add(keys.get().edit("v = 1.1", data -> data.v.fill(1.1f)));
    problems.add(keys.get().mask(RUNS.axes("111k")).backward());
    problems.add(
        dense(1, 20_000, 20)
            .type(FP32)
            .heads(1, 1)
            .size(32)
            .backward()
            .edit("d_out = 1.1", data -> data.dOut.fill(1.1f)));
    return tests();
  }

  private static KernelId onTensorCores(Kind kind) {
    return new KernelId(kind, Instructions.MMA_SYNC);
  }

  /** On Hopper a cluster divides a tile's heads, or its queries if the heads are too few. */
  @TestFactory
  Stream<DynamicTest> gradientsOfFewTilesOfKeys() {
    for (int size : SIZES) {
      problems.add(dense(1, 40, 30).heads(7, 1).size(size).backward());
      problems.add(dense(1, 300, 70).heads(1, 1).size(size).causal().diagonal(-45).backward());
    }
    problems.forEach(problem -> problem.type(FP32));
    return Rig.tests(Target.hardware(), problems);
  }

  private static Problem prompt(int size) {
    return dense(1, 140, 270).type(FP32).heads(2, 1).size(size);
  }

  /** One sequence that is cut into splits, and one that is not. */
  private static Problem step(int size) {
    return decoding(2, paged(16, 900, 9)).type(FP32).heads(4, 2).size(size);
  }

  private static Problem scaled(Problem problem, float q, float k, float v) {
    return problem.edit(
        "q, k and v times " + List.of(q, k, v),
        data -> {
          data.q.multiply(q);
          data.k.multiply(k);
          data.v.multiply(v);
        });
  }

  /** Neighbouring values lie up to 2^60 apart. */
  private static void spreadTokens(Workload data) {
    data.v.edit(
        (v, at, key, head) -> {
          for (int c = 0; c < data.v.channels; c++) {
            v[at + c] = Math.scalb(v[at + c], key % 61 - 30);
          }
        });
  }

  private void inEachKernel(int size, UnaryOperator<Problem> change) {
    problems.add(change.apply(prompt(size).backward()));
    problems.add(change.apply(step(size)));
  }

  /** The emulator would only repeat the general kernels' tests. */
  private Stream<DynamicTest> tests() {
    return Rig.tests(Target.hardware(), problems);
  }
}
