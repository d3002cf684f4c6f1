package org.flashattn.cache;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** An fp32 q over 16-bit keys and values, which is held to fp32's tolerance. */
@Tag("kernels")
class NarrowCacheTest {
  private static final List<DataType> TYPES = List.of(BF16, FP16, FP32);

  @TestFactory
  Stream<DynamicTest> inEachKindOfCall() {
    List<Problem> problems = new ArrayList<>();
    for (DataType type : List.of(BF16, FP16)) {
      Stream.of(
              dense(1, 70, 200).causal(),
              dense(1, 40, 70).size(37).featured().probabilities(PACKED),
              new Problem(ragged(1, 50, 3), paged(16, 700, 140, 9)).heads(4, 1).causal(),
              decoding(1, paged(16, 1100, 40)).heads(2, 2).size(128),
              decoding(1, paged(16, 400, 420, 390)).heads(8, 2).sharing(20),
              decoding(2, paged(16, 150)).heads(12, 1).latent(80, 64),
              dense(1, 3, 200).indices(Indices.of(40, Indices.Pattern.SCATTERED)),
              dense(1, 200, 200).size(32).selecting(Rule.moba(64, 2)))
          .forEach(problem -> problems.add(problem.narrowCache(type, type)));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> randomCallsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(),
        IntStream.range(0, RandomProblems.SEEDS / 5)
            .mapToObj(
                seed ->
                    RandomProblems.drawServing(seed + 5_000_000)
                        .narrowCache(TYPES.get(seed % 2), TYPES.get(seed / 2 % 3)))
            .toList());
  }
}
