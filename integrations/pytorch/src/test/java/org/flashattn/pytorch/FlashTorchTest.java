package org.flashattn.pytorch;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatRuntimeException;
import static org.assertj.core.api.Assertions.catchRuntimeException;
import static org.assertj.core.api.Assertions.within;
import static org.bytedeco.pytorch.global.torch.eye;
import static org.bytedeco.pytorch.global.torch.manual_seed;
import static org.bytedeco.pytorch.global.torch.randn;
import static org.junit.jupiter.api.Named.named;
import static org.junit.jupiter.params.provider.Arguments.arguments;

import java.util.List;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.bytedeco.pytorch.InferenceMode;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Named;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.MethodSource;

@SuppressWarnings("try") // Handles and guards act without being named.
class FlashTorchTest {
  @BeforeEach
  void seed() {
    manual_seed(1);
  }

  static Stream<Arguments> served() {
    return Stream.of(
            problem("plain", () -> Problem.of(70, 150)),
            problem("one query", () -> Problem.of(1, 300)),
            problem("causal, fewer queries", () -> Problem.of(70, 150).causal()),
            problem("causal, fewer keys", () -> Problem.of(150, 70).causal()),
            problem("a scale", () -> Problem.of(70, 150).scale(0.4)),
            problem("a mask", () -> Problem.of(70, 150).mask(flags(2, 1, 70, 150))),
            problem("a mask of keys", () -> Problem.of(70, 150).mask(flags(2, 1, 1, 150))),
            problem("a mask that hides rows", () -> Problem.of(70, 150).mask(flags(70, 1))),
            problem("a bias of two axes", () -> Problem.of(70, 150).mask(randn(150, 70).t())),
            problem("a bias of three axes", () -> Problem.of(70, 150).mask(randn(4, 70, 150))),
            problem("grouped views", () -> viewsOfOneProduct().grouped().causal()),
            problem("narrow values", () -> withValuesOf(8, 2, 4, 50, 32)),
            problem("no batch axis", () -> withValuesOf(32, 4, 50, 32).causal()),
            problem("no heads", () -> withValuesOf(32, 50, 32)),
            problem("strided channels", FlashTorchTest::withTransposedQueries))
        .flatMap(
            problem ->
                Stream.of(ScalarType.Float, ScalarType.BFloat16, ScalarType.Half)
                    .map(type -> arguments(problem, type)));
  }

  @ParameterizedTest
  @MethodSource("served")
  void matchesPyTorchInFp64(Supplier<Problem> source, ScalarType type) {
    Problem problem = source.get().as(type);
    List<Tensor> exact = problem.as(ScalarType.Double).bothPasses();
    Tensor own = problem.attend();
    try (FlashTorch flash = FlashTorch.install()) {
      List<Tensor> ours = problem.bothPasses();

      assertThat(flash.passedOn()).isEmpty();
      assertThat(flash.calls()).isOne();
      assertThat(ours.get(0).scalar_type().intern()).isEqualTo(type);
      assertThat(ours.get(0).is_contiguous()).isEqualTo(own.is_contiguous());
      assertClose(ours, exact, type);
    }
  }

  static Stream<Arguments> unserved() {
    return Stream.of(
        arguments(problem("fp64", () -> Problem.of(9, 9).as(ScalarType.Double)), "another type"),
        arguments(problem("five axes", () -> withValuesOf(8, 2, 2, 2, 9, 8)), "2, 3 or 4 axes"),
        arguments(problem("wide heads", () -> withValuesOf(600, 1, 2, 9, 600)), "over 576"),
        arguments(problem("no queries", () -> Problem.of(0, 9)), "empty"),
        arguments(problem("all dropped", () -> Problem.of(9, 9).dropout(1)), "dropout_p"),
        arguments(problem("one batch of keys", () -> withKeysOf(1, 4, 9, 32)), "broadcast batch"),
        arguments(problem("one head of keys", () -> withKeysOf(2, 1, 9, 32)), "enable_gqa"));
  }

  @ParameterizedTest
  @MethodSource("unserved")
  void passesOnWhatItCannotServe(Supplier<Problem> source, String reason) {
    Problem problem = source.get();
    ScalarType type = problem.q.scalar_type();
    List<Tensor> own = problem.as(type).bothPasses();
    try (FlashTorch flash = FlashTorch.install()) {
      assertSame(problem.as(type).bothPasses(), own);
      assertThat(flash.calls()).isZero();
      assertThat(flash.passedOn().keySet()).singleElement().asString().contains(reason);
      assertThat(flash.passedOn().values()).containsExactly(1L);
    }
  }

  @Test
  void aMaskThatLearnsGetsItsGradient() {
    Tensor bias = randn(9, 9).requires_grad_(true);
    Problem problem = Problem.of(9, 9).mask(bias);
    try (FlashTorch flash = FlashTorch.install()) {
      problem.attend().sin().sum().backward();
      try (NoGradGuard guard = new NoGradGuard()) {
        problem.attend();
      }

      assertThat(bias.grad().norm().item_double()).isPositive();
      assertThat(flash)
          .hasToString("flashattn took 1 calls, and passed on {the mask needs a gradient=1}");
    }
  }

  static Stream<Named<Supplier<Problem>>> bad() {
    return Stream.of(
        problem("heads without enable_gqa", FlashTorchTest::viewsOfOneProduct),
        problem("heads that do not divide", () -> withKeysOf(2, 3, 9, 32).grouped()),
        problem("head sizes", () -> withKeysOf(2, 4, 9, 16)),
        problem("batches", () -> withKeysOf(3, 4, 9, 32)),
        problem("a short mask", () -> Problem.of(9, 9).mask(flags(9, 8))),
        problem("a long mask", () -> Problem.of(9, 9).mask(flags(9, 10))),
        problem("a mask's heads", () -> Problem.of(9, 9).mask(flags(2, 2, 9, 9))),
        problem("a mask of bytes", () -> Problem.of(9, 9).mask(flags(9, 9).to(ScalarType.Byte))),
        problem("a mask in fp16", () -> Problem.of(9, 9).mask(randn(9, 9).to(ScalarType.Half))),
        problem("dropout", () -> Problem.of(9, 9).dropout(1.5)),
        problem("negative dropout", () -> Problem.of(9, 9).dropout(-3)),
        problem("one axis", () -> withValuesOf(8, 8)),
        problem("integers", () -> withTypes(ScalarType.Byte, ScalarType.Byte)),
        problem("mixed types", () -> withTypes(ScalarType.Float, ScalarType.Half)));
  }

  @ParameterizedTest
  @MethodSource("bad")
  void badArgumentsGetPyTorchsError(Supplier<Problem> source) {
    Problem problem = source.get();
    String own = catchRuntimeException(problem::attend).getMessage();
    try (FlashTorch flash = FlashTorch.install()) {
      assertThatRuntimeException()
          .isThrownBy(problem::attend)
          .withMessageStartingWith(own.lines().findFirst().orElseThrow());
      assertThat(flash.calls()).isZero();
    }
  }

  @Test
  void dropoutFollowsPyTorchsSeedAndKeepsItsMaskForBackward() {
    // With these values, the output is the weights.
    Tensor identity = eye(64).repeat(1, 2, 1, 1);
    Problem problem = new Problem(randn(1, 2, 64, 16), randn(1, 2, 64, 16), identity).dropout(0.25);
    List<Tensor> ours;
    try (FlashTorch flash = FlashTorch.install()) {
      manual_seed(2);
      ours = problem.as(ScalarType.Float).bothPasses();
      assertThat(problem.attend().equal(ours.get(0))).isFalse();
      manual_seed(2);
      assertThat(problem.attend().equal(ours.get(0))).isTrue();
      assertThat(flash.calls()).isEqualTo(3);
    }

    Tensor kept = ours.get(0).ne(new Scalar(0)).to(ScalarType.Double);
    assertThat(kept.mean().item_double()).isCloseTo(0.75, within(0.02));
    Problem wide = problem.as(ScalarType.Double);
    Tensor weights = wide.q.matmul(wide.k.transpose(2, 3)).div(new Scalar(4)).softmax(3);
    List<Tensor> exact = wide.backward(weights.mul(kept).div(new Scalar(0.75)).matmul(wide.v));
    assertClose(ours, exact, ScalarType.Float);
  }

  @Test
  void backwardStaysWithWhoeverRanForward() {
    Problem problem = Problem.of(70, 150).mask(flags(70, 150));
    List<Tensor> own = problem.as(ScalarType.Float).bothPasses();
    Problem early = problem.as(ScalarType.Float);
    Tensor earlyOut = early.attend();
    Problem late = problem.dropout(0.5).as(ScalarType.Float);
    Tensor lateOut;
    List<Tensor> ours;
    try (FlashTorch flash = FlashTorch.install()) {
      assertSame(early.backward(earlyOut), own);
      manual_seed(2);
      ours = problem.as(ScalarType.Float).bothPasses();
      manual_seed(2);
      lateOut = late.attend();
    }
    assertSame(late.backward(lateOut), ours);
  }

  @Test
  void servesInferenceModeOnSeveralThreads() {
    Problem problem = Problem.of(70, 150).causal();
    try (FlashTorch flash = FlashTorch.install()) {
      Tensor expected = problem.attend();
      Stream<Boolean> same =
          IntStream.range(0, 40)
              .parallel()
              .mapToObj(
                  i -> {
                    try (InferenceMode mode = new InferenceMode(true)) {
                      return problem.attend().equal(expected);
                    }
                  });

      assertThat(same).containsOnly(true);
      assertThat(flash.calls()).isEqualTo(41);
    }
  }

  @Test
  void keepsNoReferenceToItsTensors() {
    Tensor mask = flags(9, 9);
    Problem problem = Problem.of(9, 9).mask(mask);
    long references = mask.use_count();
    try (FlashTorch flash = FlashTorch.install()) {
      assertThat(problem.attend().use_count()).isOne();
      assertThat(problem.dropout(1).attend().use_count()).isOne();
    }
    assertThat(List.of(problem.q, problem.k, problem.v)).allMatch(it -> it.use_count() == 1);
    // Each call's TensorOptional holds one, until it is collected.
    assertThat(mask.use_count()).isLessThanOrEqualTo(references + 2);
  }

  @Test
  void closingGivesTheCallsBackAndKeepsTheCounts() {
    Problem problem = Problem.of(70, 150);
    Tensor own = problem.attend();
    FlashTorch first = FlashTorch.install();
    try (first) {
      assertThat(problem.attend().equal(own)).isFalse();
      assertThatIllegalStateException()
          .isThrownBy(FlashTorch::install)
          .withMessageContaining("already installed");
    }
    assertThat(problem.attend().equal(own)).isTrue();

    try (FlashTorch second = FlashTorch.install()) {
      first.close();
      problem.attend();
      problem.attend();
      assertThat(first.calls()).isOne();
      assertThat(second.calls()).isEqualTo(2);
    }
  }

  private static Named<Supplier<Problem>> problem(String name, Supplier<Problem> source) {
    return named(name, source);
  }

  private static Tensor flags(long... shape) {
    return randn(shape).gt(new Scalar(-0.5));
  }

  private static Problem viewsOfOneProduct() {
    Tensor heads = randn(2, 90, 8, 32).transpose(1, 2);
    return new Problem(heads.narrow(1, 0, 4), heads.narrow(1, 4, 2), heads.narrow(1, 6, 2));
  }

  private static Problem withValuesOf(long size, long... shape) {
    long[] values = shape.clone();
    values[values.length - 1] = size;
    return new Problem(randn(shape), randn(shape), randn(values));
  }

  private static Problem withKeysOf(long... shape) {
    return new Problem(randn(2, 4, 9, 32), randn(shape), randn(shape));
  }

  private static Problem withTransposedQueries() {
    Problem packed = Problem.of(32, 150);
    return new Problem(packed.q.transpose(2, 3), packed.k, packed.v);
  }

  private static Problem withTypes(ScalarType queries, ScalarType keys) {
    Problem problem = Problem.of(9, 9);
    return new Problem(problem.q.to(queries), problem.k.to(keys), problem.v.to(keys));
  }

  /** Allows a relative error of one epsilon in 16 bits, and of 16 in fp32, where sums round too. */
  private static void assertClose(List<Tensor> actual, List<Tensor> exact, ScalarType type) {
    double bound =
        type == ScalarType.BFloat16 ? 0x1p-7 : type == ScalarType.Half ? 0x1p-10 : 0x1p-19;
    for (int i = 0; i < exact.size(); i++) {
      Tensor error = actual.get(i).to(ScalarType.Double).sub(exact.get(i)).norm();
      assertThat(error.div(exact.get(i).norm()).item_double()).as("result %d", i).isLessThan(bound);
    }
  }

  private static void assertSame(List<Tensor> actual, List<Tensor> expected) {
    for (int i = 0; i < expected.size(); i++) {
      assertThat(actual.get(i).equal(expected.get(i))).as("result %d", i).isTrue();
    }
  }
}
