package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.catchThrowable;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;

import java.util.List;
import java.util.function.Consumer;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.MethodSource;

/** Bad or differing arguments give every rank an exception, and leave the group usable. */
class AgreementTest {
  private static final Attention CAUSAL = Attention.causal();
  private static final Sharding SHARDING = Sharding.balanced(12, 3);
  private static final Layer LAYER = Layer.small(SHARDING);

  static Stream<Arguments> oddCalls() {
    return Stream.of(
        odd("window_left=3", g -> g.ring(CAUSAL.windowLeft(3), SHARDING).forward(LAYER.inputs(g))),
        odd("contiguous", g -> g.ring(CAUSAL, Sharding.contiguous(12, 3)).forward(LAYER.inputs(g))),
        odd("2 documents", g -> g.ring(CAUSAL, SHARDING.documents(5, 7)).forward(LAYER.inputs(g))),
        odd("all-to-all", g -> g.allToAll(CAUSAL, SHARDING).forward(LAYER.inputs(g))),
        odd("decoding", g -> g.decode(CAUSAL, cache(g, 4))),
        odd("q = BF16[1, tokens, 4, 8]", g -> ring(g, inputs(g, BF16, 1, 4, 4, 8))),
        odd("q = FP32[1, tokens, 4, 16]", g -> ring(g, inputs(g, FP32, 1, 4, 4, 16))),
        odd("sinks = present", g -> ring(g, LAYER.inputs(g).sinks(g.stream().tensor(FP32, 4)))),
        odd("expected [B, 4, ...]", g -> ring(g, inputs(g, FP32, 1, 5, 4, 8))),
        odd("expected FP16, BF16 or FP32", g -> ring(g, inputs(g, INT8, 1, 4, 4, 8))),
        odd("sinks has", g -> ring(g, LAYER.inputs(g).sinks(g.stream().tensor(FP32, 5)))),
        odd(
            "sharding has 2 ranks",
            g -> g.ring(CAUSAL, Sharding.balanced(8, 2)).forward(LAYER.inputs(g))),
        odd("softcap", g -> g.ring(CAUSAL.softcap(-1), SHARDING).forward(LAYER.inputs(g))),
        odd("inputs is null", g -> ring(g, null)));
  }

  @ParameterizedTest(name = "{0}")
  @MethodSource("oddCalls")
  void oneRanksOddCallFailsAll(String message, Consumer<Group> odd) {
    assertAllRefuse(
        message, g -> (g.rank() == 1 ? odd : (Consumer<Group>) AgreementTest::goodCall).accept(g));
  }

  @Test
  void documentsOfOtherLengthsAreADisagreement() {
    assertAllRefuse(
        "digest",
        g ->
            g.ring(CAUSAL, SHARDING.documents(5 + g.rank(), 7 - g.rank()))
                .forward(LAYER.inputs(g)));
  }

  @Test
  void backwardComparesItsOwnTensors() {
    assertAllRefuse(
        "d_lse = present",
        g -> {
          AttentionResult result = ring(g, LAYER.inputs(g));
          AttentionResult gradient = g.rank() == 2 ? result : AttentionResult.of(result.output());
          g.ring(CAUSAL, SHARDING).backward(LAYER.inputs(g), result, gradient);
        });
    assertAllRefuse(
        "lse",
        g -> {
          AttentionResult result = AttentionResult.of(ring(g, LAYER.inputs(g)).output());
          g.ring(CAUSAL, SHARDING).backward(LAYER.inputs(g), result, result);
        });
  }

  @Test
  void decodingComparesTheQueries() {
    assertAllRefuse("q = FP32[1, 2, 4, 8]", g -> g.decode(CAUSAL, cache(g, g.rank() == 2 ? 2 : 1)));
  }

  static Stream<Arguments> otherOptions() {
    return Stream.of(
        Arguments.of("diagonal", CAUSAL.diagonal(0)),
        Arguments.of("dropout", CAUSAL.dropout(0.1, 1, 2)),
        Arguments.of("block_q", CAUSAL.blocks(16, 64)),
        Arguments.of("precision", CAUSAL.precision(Precision.INT8)),
        Arguments.of("scale_block", CAUSAL.scaleBlock(64)),
        Arguments.of("batch_invariant", CAUSAL.batchInvariant()),
        Arguments.of("shared_prefix", CAUSAL.sharedPrefix()),
        Arguments.of("bias_gradient", CAUSAL.biasGradient()),
        Arguments.of("all_rows", CAUSAL.allRows()));
  }

  @ParameterizedTest(name = "{0}")
  @MethodSource("otherOptions")
  void otherOptionsAreRefusedByName(String name, Attention attention) {
    String message = "does not take " + name;
    assertAllRefuse(message, g -> g.ring(attention, SHARDING).forward(LAYER.inputs(g)));
    assertAllRefuse(message, g -> g.allToAll(attention, SHARDING).forward(LAYER.inputs(g)));
    assertAllRefuse(message, g -> g.decode(attention, cache(g, 1)));
  }

  @Test
  void eachFormRefusesWhatItCannotDo() {
    assertAllRefuse("take chunk", g -> g.ring(CAUSAL.chunk(4), SHARDING).forward(LAYER.inputs(g)));
    assertAllRefuse("take chunk", g -> g.decode(CAUSAL.chunk(4), cache(g, 1)));
    assertAllRefuse(
        "at least 3 key heads",
        g -> g.allToAll(CAUSAL, SHARDING).forward(inputs(g, FP32, 1, 4, 2, 8)));
    assertAllRefuse(
        "a batch of 1",
        g -> g.ring(CAUSAL, SHARDING.documents(5, 7)).forward(inputs(g, FP32, 2, 4, 2, 8)));
  }

  private static void assertAllRefuse(String message, Consumer<Group> call) {
    List<Throwable> thrown =
        Layer.onRanks(
            SHARDING.ranks(),
            group -> {
              float[] before = goodCall(group);
              Throwable refusal = catchThrowable(() -> call.accept(group));
              assertThat(goodCall(group)).isEqualTo(before);
              return refusal;
            });
    assertThat(thrown)
        .allSatisfy(
            it ->
                assertThat(it)
                    .isInstanceOfAny(IllegalArgumentException.class, NullPointerException.class)
                    .hasMessageContaining(message));
  }

  private static Arguments odd(String message, Consumer<Group> call) {
    return Arguments.of(message, call);
  }

  private static float[] goodCall(Group group) {
    return ring(group, LAYER.inputs(group)).output().toFloatArray();
  }

  private static AttentionResult ring(Group group, ShardInputs inputs) {
    return group.ring(CAUSAL, SHARDING).forward(inputs);
  }

  private static ShardInputs inputs(Group group, DataType type, long... shape) {
    Tensor x = group.stream().tensor(type, shape);
    return ShardInputs.of(x, x, x);
  }

  private static CacheShard cache(Group group, int queries) {
    Tensor x = group.stream().tensor(FP32, 1, queries, 4, 8);
    return CacheShard.of(x, x, x);
  }
}
