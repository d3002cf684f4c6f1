package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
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
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.OnEveryDevice;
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

  /** In bf16 the second value is 3, and the mean of the three has no 16-bit form. */
  @OnEveryDevice
  void aKvCacheRoundsOnlyWhatItStores(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream).layers(1).heads(1).headSize(1).type(BF16).pages(1).build();
      KvCache.Batch batch = cache.newBatch(1, 3, 3);
      batch.extend(List.of(cache.add()), 3);
      Tensor zeros = stream.tensor(FP32, 3, 1, 1).copyFrom(new float[3]);
      Tensor values = stream.tensor(FP32, 3, 1, 1).copyFrom(new float[] {1, 3.001f, 1});
      Append.plain().run(stream, batch.appendInputs(0, zeros, values));
      Tensor out = Attention.causal().forward(stream, batch.attentionInputs(0, zeros)).output();
      assertThat(out.toFloatArray()).containsExactly(new float[] {1, 2, 5f / 3}, within(1e-6f));
    }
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
