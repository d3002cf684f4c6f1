package org.flashattn.samples.tools.bench;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;

import java.util.BitSet;
import java.util.List;
import java.util.Map;
import java.util.function.DoubleSupplier;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.GradientCheck;
import org.flashattn.samples.check.OutputCheck;
import org.flashattn.samples.check.Place;
import org.flashattn.samples.check.SelectionCheck;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Window;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedClass;
import org.junit.jupiter.params.provider.MethodSource;

/** The rows' checks pass what is right, and fail what is not. */
@ParameterizedClass
@MethodSource("org.flashattn.Device#all")
class ChecksTest {
  private static final List<Shape> SHAPES =
      List.of(
          shape("b2 s70 h4/2 d64 full"),
          shape("b2 s70 h2/2 d64 causal window9"),
          shape("3 s5,90,33 h4/1 d64 causal"));

  private final DeviceStream stream;
  private final RandomTensors random;
  private final Trial trial;

  ChecksTest(Device device) {
    stream = device.newStream();
    random = new RandomTensors(stream);
    trial = new Trial(device, random);
  }

  @AfterEach
  void close() {
    trial.close();
    stream.close();
  }

  @Test
  void noticesOtherKeys() {
    for (Shape shape : SHAPES) {
      Activations x = trial.activations(shape, BF16);
      Layer layer = Layer.of(x);
      layer.prepare().run();
      assertThat(layer.largestError()).isStrictlyBetween(0.0, 0.01);
      random.fill(x.k());
      assertWrong(layer::largestError, "");
    }
  }

  @Test
  void followsEachOption() {
    for (String option : List.of("softcap", "alibi", "dropout", "bias", "bias-fp32", "mask")) {
      Activations x = trial.activations(shape("b2 s70 h4/2 d64 causal"), DataType.FP32);
      Layer layer = Layer.of(x);
      Options.take(new Words(option)).accept(layer, trial);
      layer.prepare().run();
      assertThat(layer.largestError()).isLessThan(1e-4);
      OutputCheck plain = new OutputCheck(x.shape(), x.q(), layer.out, x);
      assertWrong(() -> plain.largestError(Precision.EXACT), "");
    }
  }

  @Test
  void patternsShowTheKeysThatTheirWordsSay() {
    Shape shape = shape("b2 s12 h1/1 d8 full");
    Map.of(
            "kept12,5", List.of(new KeyRange(0, 5)),
            "prefix3", List.of(new KeyRange(0, 8)),
            "prefix10", List.of(new KeyRange(0, 10)),
            "grid4 reach1", List.of(new KeyRange(2, 4), new KeyRange(6, 8), new KeyRange(10, 12)))
        .forEach(
            (words, keys) -> {
              KeyPattern pattern =
                  KeyPattern.take(new Words(words), shape, /* inOneRange= */ false).orElseThrow();
              assertThat(pattern.rule().keysOf(1, 7)).isEqualTo(keys);
            });
  }

  @Test
  void movesTheLogits() {
    Activations x = trial.activations(shape("b2 s101 h2/1 d64 causal"), DataType.FP32);
    Logits.take(new Words("offset2000 rising1000")).orElseThrow().applyTo(x);
    Tensor lse = Layer.of(x).attention.forward(x.stream(), Layer.of(x).newInputs()).lse();
    float[] ofQueries = lse.select(0, 1).select(1, 1).toFloatArray();
    for (int query = 0; query < ofQueries.length; query++) {
      assertThat(ofQueries[query]).isCloseTo(2000 + 10 * query, within(5f));
    }
  }

  @Test
  void noticesTheGradientOfAnotherBias() {
    Activations x = trial.activations(shape("b2 s70 h4/2 d64 full"), BF16);
    Layer layer = Layer.of(x);
    Options.take(new Words("bias")).accept(layer, trial);
    AttentionInputs inputs = layer.newInputs();
    AttentionResult result = layer.attention.forward(x.stream(), inputs);
    Tensor dOut = trial.random(BF16, x.q().shape());
    Tensor dBias =
        layer
            .attention
            .biasGradient()
            .backward(x.stream(), inputs, result, AttentionResult.of(dOut))
            .bias();
    DoubleSupplier check =
        () -> GradientCheck.biasError(x, result, dOut, dBias, layer.check::applyOptions);
    assertThat(check.getAsDouble()).isStrictlyBetween(0.0, 0.01);
    layer.bias.copyFrom(trial.random(BF16, layer.bias.shape()));
    assertWrong(check, "the bias's gradient");
  }

  @Test
  void measuresWhatQuantisationLoses() {
    Activations x = trial.activations(shape("b2 s200 h4/2 d64 causal"), BF16);
    Layer exact = Layer.of(x);
    exact.prepare().run();
    assertThat(exact.check.measure(4).overall()).isBetween(1e-4, 0x1p-8);
    for (Precision precision : List.of(Precision.INT8, Precision.FP8)) {
      Layer layer = Layer.of(x, ForwardRows.codes(x, precision));
      layer.prepare().run();
      assertThat(layer.check.largestError(precision)).isPositive();
      assertWrong(layer::largestError, "");
      OutputCheck.Errors errors = layer.check.measure(4);
      assertThat(errors.overall()).isBetween(0.02, 0.08).isLessThan(errors.worstHead());
    }
  }

  @Test
  void noticesGradientsThatAreATwentiethTooLarge() {
    for (Shape shape : SHAPES) {
      Activations x = trial.activations(shape, BF16);
      Layer layer = Layer.of(x);
      AttentionInputs inputs = layer.newInputs();
      AttentionResult result = layer.attention.forward(x.stream(), inputs);
      Tensor dOut = trial.random(BF16, x.q().shape());
      AttentionGradients gradients =
          layer.attention.backward(x.stream(), inputs, result, AttentionResult.of(dOut));
      DoubleSupplier check =
          () -> GradientCheck.largestError(x, result, dOut, gradients, layer.check::applyOptions);
      Map.of("dq", gradients.q(), "dk", gradients.k(), "dv", gradients.v())
          .forEach(
              (name, gradient) -> {
                assertThat(check.getAsDouble()).isStrictlyBetween(0.0, 0.01);
                float[] right = gradient.toFloatArray();
                float[] larger = new float[right.length];
                for (int i = 0; i < right.length; i++) {
                  larger[i] = 1.05f * right[i];
                }
                gradient.copyFrom(larger);
                assertWrong(check, name);
                gradient.copyFrom(right);
              });
    }
  }

  @Test
  void tellsBlocksFromAllKeys() {
    for (String blocks : List.of("blocks64 keep1in2", "moba block64 top3")) {
      Activations x = trial.activations(shape("b2 s600 h4/2 d64 causal"), BF16);
      Layer layer = Layer.of(x);
      PreparedCall dense = layer.prepare();
      Sparsity sparsity = Sparsity.take(new Words(blocks)).orElseThrow();
      sparsity.prepare(layer, /* decoding= */ false).all().forEach(PreparedCall::run);
      assertThat(layer.largestError()).isPositive().isLessThan(0x1p-7);
      dense.run();
      assertWrong(layer::largestError, "query");
    }
  }

  @Test
  void noticesAWrongChoiceOfBlocks() {
    Activations x = trial.activations(shape("b1 s256 h1/1 d64 causal"), BF16);
    Tensor summaries = BlockSelection.moba(64, 3).summarize(x.stream(), Layer.of(x).newInputs());
    SelectionCheck check = new SelectionCheck(x.shape(), x.q(), x, summaries, 64, 2);
    Place last = new Place(0, 0, 255, 255);
    BitSet all = BitSet.valueOf(new long[] {0b1111});
    check.check(last, all);
    for (long kept : new long[] {0b0111, 0b1000}) {
      assertThatIllegalStateException()
          .isThrownBy(() -> check.check(last, BitSet.valueOf(new long[] {kept})))
          .withMessageContaining("lacks block");
    }
    random.fill(summaries);
    assertThatIllegalStateException()
        .isThrownBy(() -> check.check(last, all))
        .withMessageContaining("the summary of block 2");
  }

  @Test
  void tellsListedKeysFromAllKeys() {
    Shape shape = Shape.dense(3, 700, 4, 1, 576, Window.FULL);
    for (boolean paged : new boolean[] {true, false}) {
      DataType type = paged ? DataType.MLA656 : DataType.E4M3;
      Layer layer = Layer.of(trial, RandomCache.latent(trial, shape, type, paged ? 64 : 0, 512), 2);
      OutputCheck ofAll = new OutputCheck(shape, layer.q, layer.out, layer.store);
      PreparedCall all = layer.prepare();
      LatentRows.listKeys(layer, 600, paged);
      all.run();
      assertThat(ofAll.largestError(Precision.EXACT)).isPositive();
      assertWrong(layer::largestError, "");
      layer.prepare().run();
      assertThat(layer.largestError()).isPositive();
      assertWrong(() -> ofAll.largestError(Precision.EXACT), "");
    }
  }

  private static Shape shape(String words) {
    return new Words(words).shape();
  }

  private static void assertWrong(DoubleSupplier check, String what) {
    assertThatIllegalStateException()
        .isThrownBy(check::getAsDouble)
        .withMessageContaining("wrong result: " + what);
  }
}
