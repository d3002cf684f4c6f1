package org.flashattn.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.bytedeco.pytorch.global.torch.manual_seed;
import static org.bytedeco.pytorch.global.torch.randn;
import static org.bytedeco.pytorch.global.torch.zeros;

import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.flashattn.Attention;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

/** The reference is PyTorch's attention and autograd in fp64. */
class AttentionTapeTest {
  private static final double FP32_ERROR = 1e-5;

  private final PointerScope scope = new PointerScope();
  @AutoClose private final TorchBridge bridge = new TorchBridge();
  private final AttentionTape tape = new AttentionTape(bridge);
  private final Pass flash = new Pass.Flash(tape);

  private interface Model {
    Tensor output(Pass pass, List<Tensor> parameters);
  }

  @BeforeEach
  void seed() {
    manual_seed(1);
  }

  @AfterEach
  void freeTensors() {
    scope.close();
  }

  @ParameterizedTest
  @CsvSource({"Float, 1e-5", "Half, 2e-3", "BFloat16, 2e-2"})
  void takesHeadsFirstTensorsOfEachType(ScalarType type, double error) {
    assertGradients(
        (pass, p) ->
            pass.attend(
                p.get(0).transpose(1, 2), p.get(1).transpose(1, 2), p.get(2).transpose(1, 2)),
        error,
        randn(2, 6, 37, 16).to(type),
        randn(2, 2, 37, 16).to(type),
        randn(2, 2, 37, 24).to(type));
  }

  static IntStream seeds() {
    return IntStream.range(0, 12);
  }

  /** Layers share a weight and read any earlier result, so some are used twice and some never. */
  @ParameterizedTest
  @MethodSource("seeds")
  void differentiatesAnyWiringWithOrWithoutCuts(int seed) {
    Model model =
        (pass, p) -> {
          Random random = new Random(seed);
          Tensor[] results = new Tensor[5];
          results[0] = p.get(0);
          for (int i = 1; i < results.length; i++) {
            Tensor x = results[random.nextInt(i)];
            x = random.nextBoolean() ? pass.enterLayer(x) : x;
            Tensor k = results[random.nextInt(i)].matmul(p.get(1)).tanh();
            results[i] = x.add(pass.attend(x, k, results[random.nextInt(i)])).tanh();
          }
          return results[4].add(results[random.nextInt(4)]);
        };
    assertGradients(model, FP32_ERROR, randn(2, 9, 2, 8), randn(8, 8).div(new Scalar(3)));
  }

  @Test
  void takesFrozenAndBroadcastInputs() {
    assertGradients(
        (pass, p) ->
            pass.attend(
                p.get(0).detach().expand(3, 9, 2, 8), p.get(0).expand(3, 9, 2, 8), p.get(1)),
        FP32_ERROR,
        randn(1, 9, 2, 8),
        randn(3, 9, 2, 8));
  }

  @Test
  void givesQueriesWithoutKeysAGradientOfZero() {
    Tensor q = randn(1, 3, 2, 8).requires_grad_(true);
    Tensor none = randn(1, 0, 2, 8);

    tape.backward(flash.attend(q, none, none).sum());

    assertThat(q.grad().equal(zeros(1, 3, 2, 8))).isTrue();
  }

  @Test
  void backwardRepeatsTheDropoutOfForward() {
    Tensor x = randn(1, 16, 2, 8);
    Tensor v = randn(1, 16, 2, 8).requires_grad_(true);
    Tensor loss = tape.attend(Attention.causal().dropout(0.5, 7, 0), x, x, v).square().sum();

    tape.backward(loss);

    // The loss is a quadratic form in v, if both passes drop the same entries.
    double product = v.grad().mul(v).sum().item_double();
    assertThat(product / loss.item_double()).isBetween(2 - FP32_ERROR, 2 + FP32_ERROR);
  }

  @Test
  @SuppressWarnings("try") // The guard acts without being named.
  void recordsNothingWithoutGradMode() {
    Tensor x = randn(1, 3, 2, 8).requires_grad_(true);
    try (NoGradGuard guard = new NoGradGuard()) {
      assertThat(tape.cut(x)).isSameAs(x);
      assertThat(flash.attend(x, x, x).requires_grad()).isFalse();
    }
  }

  @Test
  void aBorrowedViewIsPyTorchsOwnMemory() {
    Tensor matrix = zeros(2, 3);
    try (TorchBridge.Loan loan = bridge.loanFor(matrix)) {
      loan.borrow("column", matrix.select(1, 2)).copyFrom(new float[] {5, 7});
      assertThat(loan.borrow("matrix", matrix).toFloatArray()).containsExactly(0, 0, 5, 0, 0, 7);
    }
    assertThat(matrix.sum().item_double()).isEqualTo(12);
  }

  @Test
  void refusesInputsThatChangedInPlace() {
    Tensor x = randn(1, 3, 2, 8).requires_grad_(true);
    Tensor k = x.clone();
    Tensor loss = flash.attend(x, k, x).sum();
    k.narrow(1, 0, 1).zero_();

    assertThatIllegalStateException()
        .isThrownBy(() -> tape.backward(loss))
        .withMessageContaining("changed in place");
  }

  @Test
  void refusesASecondBackward() {
    Tensor x = randn(1, 3, 2, 8).requires_grad_(true);
    Tensor loss = flash.attend(x, x, x).sum();
    tape.backward(loss);

    assertThatIllegalStateException()
        .isThrownBy(() -> tape.backward(loss))
        .withMessageContaining("a new tape");
  }

  @Test
  void namesABadTensor() {
    Tensor x = randn(1, 3, 2, 8);

    assertThatIllegalArgumentException()
        .isThrownBy(() -> flash.attend(x, x.to(ScalarType.Double), x))
        .withMessageStartingWith("k is Double; expected Float");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> flash.attend(x.squeeze(0), x, x))
        .withMessageStartingWith("q is [3, 2, 8]");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> flash.attend(x, x, x.to(new Device("meta"), ScalarType.Float)))
        .withMessage("v is on meta; expected cpu");
  }

  private void assertGradients(Model model, double error, Tensor... parameters) {
    List<Tensor> actual = List.of(parameters);
    List<Tensor> expected = actual.stream().map(p -> p.to(ScalarType.Double)).toList();
    differentiate(model, flash, actual);
    differentiate(model, new Pass.PyTorch(), expected);

    for (int i = 0; i < parameters.length; i++) {
      Tensor reference = expected.get(i).grad();
      assertThat(actual.get(i).grad().sub(reference).norm().item_double())
          .as("error in the gradient of parameter %s", i)
          .isLessThan(error * reference.norm().item_double());
    }
  }

  private static void differentiate(Model model, Pass pass, List<Tensor> parameters) {
    parameters.forEach(parameter -> parameter.requires_grad_(true));
    pass.backward(model.output(pass, parameters).to(ScalarType.Double).sin().sum());
  }
}
