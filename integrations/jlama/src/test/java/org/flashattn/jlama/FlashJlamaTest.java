package org.flashattn.jlama;

import static com.github.tjake.jlama.math.ActivationFunction.Type.GELU;
import static com.github.tjake.jlama.math.ActivationFunction.Type.SILU;
import static com.github.tjake.jlama.safetensors.DType.BF16;
import static com.github.tjake.jlama.safetensors.DType.F32;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatIndexOutOfBoundsException;
import static org.assertj.core.api.Assertions.within;

import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.model.CausalSelfAttention;
import com.github.tjake.jlama.model.DistributedContext;
import com.github.tjake.jlama.model.TransformerBlock;
import com.github.tjake.jlama.model.gemma2.Gemma2Config;
import com.github.tjake.jlama.model.gemma2.Gemma2Model;
import com.github.tjake.jlama.model.llama.LlamaConfig;
import com.github.tjake.jlama.model.llama.LlamaModel;
import com.github.tjake.jlama.model.qwen2.Qwen2Model;
import com.github.tjake.jlama.safetensors.Config;
import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.KvBufferCache;
import com.github.tjake.jlama.tensor.KvBufferCache.KvBuffer;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.Random;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.Named;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** Jlama's own attention is the reference: what counts is that a model behaves as before. */
class FlashJlamaTest {
  private static final int CONTEXT = 1024;
  private static final int WORDS = 64;

  /**
   * Prompts and single tokens, which start and end within pages of 256 and on their edges. The last
   * ones read a group of two pages, which is copied, and a group of one, which is not.
   */
  private static final int[] STEPS = {5, 1, 249, 1, 1, 280, 1, 3, 1};

  private static Config config(int heads, int keyHeads) {
    return new LlamaConfig(
        CONTEXT, 64 * heads, 128, heads, keyHeads, 4, 1e-5f, WORDS, 0, 1, SILU, null, null);
  }

  private static AbstractModel llama(Config config) {
    return new LlamaModel(config, new RandomWeights(config), null, F32, F32, Optional.empty());
  }

  private static AbstractModel gemma(int width) {
    Config config =
        new Gemma2Config(
            CONTEXT, width, 128, 8, 4, 4, 1e-5f, WORDS, 0, 1, GELU, null, null, 32, 9f, 2f);
    return new Gemma2Model(config, new RandomWeights(config), null, F32, F32, Optional.empty());
  }

  static Stream<Named<AbstractModel>> models() {
    Config biased = config(4, 2);
    return Stream.of(
        Named.of("grouped heads", llama(config(4, 2))),
        Named.of("a key head for each", llama(config(2, 2))),
        Named.of(
            "biases",
            new Qwen2Model(biased, new RandomWeights(biased), null, F32, F32, Optional.empty())),
        Named.of("softcap", gemma(320)));
  }

  /** Returns the hidden states of the given steps of a conversation. */
  private static float[] converse(
      AbstractModel model, KvBuffer memory, int seed, int from, int to) {
    float[] states = new float[0];
    for (int step = from; step < to; step++) {
      int[] tokens = new Random(100L * seed + step).ints(STEPS[step], 0, WORDS).toArray();
      int start = Arrays.stream(STEPS, 0, step).sum();
      try (AbstractTensor<?, ?> hidden = model.batchForward(tokens, start, memory)) {
        float[] more = numbers(hidden);
        states = Arrays.copyOf(states, states.length + more.length);
        System.arraycopy(more, 0, states, states.length - more.length, more.length);
      }
    }
    return states;
  }

  private static float[] converse(AbstractModel model, int seed) {
    try (KvBuffer memory = newMemory(model)) {
      return converse(model, memory, seed, 0, STEPS.length);
    }
  }

  private static float[] numbers(AbstractTensor<?, ?> rows) {
    int width = rows.shape().last();
    float[] numbers = new float[(int) rows.size()];
    for (int i = 0; i < numbers.length; i++) {
      numbers[i] = rows.get(i / width, i % width);
    }
    return numbers;
  }

  private static KvBuffer newMemory(AbstractModel model) {
    return new KvBufferCache(model).getEphemeralKvBuffer();
  }

  private static List<CausalSelfAttention> layers(AbstractModel model) {
    return Arrays.stream(Internals.blocks(model)).map(Internals::attention).toList();
  }

  private static void assertAlike(float[] actual, float[] expected) {
    assertThat(actual).hasSameSizeAs(expected);
    double error = 0;
    double size = 0;
    for (int i = 0; i < actual.length; i++) {
      error = Math.max(error, Math.abs(actual[i] - expected[i]));
      size = Math.max(size, Math.abs(expected[i]));
    }
    assertThat(error).isCloseTo(0, within(1e-4 * size));
  }

  @ParameterizedTest
  @MethodSource("models")
  void aModelGivesTheSameStates(AbstractModel model) {
    float[] expected = converse(model, 1);
    FlashJlama flash = FlashJlama.install(model);
    assertThat(layers(model)).hasOnlyElementsOfType(FlashSelfAttention.class);
    assertAlike(converse(model, 1), expected);
    flash.close();
    assertThat(layers(model)).doesNotHaveAnyElementsOfTypes(FlashSelfAttention.class);
  }

  @Test
  void aConversationGoesOnAcrossInstallAndClose() {
    AbstractModel model = llama(config(4, 2));
    KvBuffer plain = newMemory(model);
    KvBuffer mixed = newMemory(model);
    converse(model, plain, 1, 0, 3);
    converse(model, mixed, 1, 0, 3);
    float[] middle = converse(model, plain, 1, 3, 6);
    FlashJlama flash = FlashJlama.install(model);
    assertAlike(converse(model, mixed, 1, 3, 6), middle);
    flash.close();
    assertAlike(converse(model, mixed, 1, 6, 9), converse(model, plain, 1, 6, 9));
  }

  @Test
  void aConversationInFilesIsReadBack(@TempDir Path folder) {
    AbstractModel model = llama(config(4, 2));
    model.getConfig().setWorkingDirectory(folder.toFile());
    KvBuffer plain = newMemory(model);
    converse(model, plain, 1, 0, 3);
    float[] expected = converse(model, plain, 1, 3, 5);
    UUID session = new UUID(0, 1);
    FlashJlama flash = FlashJlama.install(model);
    try (KvBufferCache files = new KvBufferCache(model)) {
      converse(model, files.getKvBuffer(session), 1, 0, 3);
    }
    try (KvBufferCache files = new KvBufferCache(model)) {
      assertAlike(converse(model, files.getKvBuffer(session), 1, 3, 5), expected);
    }
    flash.close();
  }

  /** Only a layer's attention is called: Jlama's feed-forward blocks cannot serve two at once. */
  @Test
  void severalCallersGetWhatEachWouldAlone() {
    AbstractModel model = llama(config(4, 2));
    List<float[]> expected = IntStream.range(0, 3).mapToObj(seed -> attend(model, seed)).toList();
    FlashJlama flash = FlashJlama.install(model);
    List<CompletableFuture<float[]>> together =
        IntStream.range(0, 3)
            .mapToObj(
                seed ->
                    CompletableFuture.supplyAsync(
                        () -> attend(model, seed), work -> new Thread(work).start()))
            .toList();
    for (int seed = 0; seed < together.size(); seed++) {
      assertAlike(together.get(seed).join(), expected.get(seed));
    }
    flash.close();
  }

  /** Returns the first layer's attention for the last token of a conversation. */
  private static float[] attend(AbstractModel model, int seed) {
    Random random = new Random(seed);
    int width = model.getConfig().embeddingLength;
    KvBuffer memory = newMemory(model);
    AbstractTensor<?, ?> out = null;
    int start = 0;
    for (int tokens : STEPS) {
      AbstractTensor<?, ?> input = model.makeDenseTensor(tokens, width);
      for (int i = 0; i < tokens * width; i++) {
        input.set((float) random.nextGaussian(), i / width, i % width);
      }
      out = layers(model).get(0).forward(input, start, memory, Optional.empty());
      start += tokens;
    }
    return numbers(out);
  }

  @Test
  void theEndOfTheRotaryTableIsAnErrorAsBefore() {
    AbstractModel model = llama(config(4, 2));
    FlashJlama flash = FlashJlama.install(model);
    assertThatIndexOutOfBoundsException()
        .isThrownBy(() -> model.batchForward(new int[] {1}, CONTEXT - 2, newMemory(model)))
        .withMessage("Jlama's rotary table has 1024 rows; needed 1025");
    flash.close();
  }

  @Test
  void aSecondInstallIsRefusedAndASecondCloseHarmless() {
    AbstractModel model = llama(config(2, 2));
    FlashJlama first = FlashJlama.install(model);
    assertThatIllegalStateException()
        .isThrownBy(() -> FlashJlama.install(model))
        .withMessage("flashattn is already installed in this LlamaModel");
    first.close();
    FlashJlama second = FlashJlama.install(model);
    first.close();
    assertThat(Internals.attention(Internals.blocks(model)[0]))
        .isInstanceOf(FlashSelfAttention.class);
    second.close();
  }

  @Test
  void aModelWithAnAttentionOfItsOwnIsRefusedAndUnchanged() {
    AbstractModel model = llama(config(2, 2));
    TransformerBlock[] blocks = Internals.blocks(model);
    Internals.setAttention(blocks[3], new CausalSelfAttention(model, 3, null, null, null, null) {});
    assertThatIllegalArgumentException()
        .isThrownBy(() -> FlashJlama.install(model))
        .withMessageContaining("LlamaModel: its attention is a " + getClass().getName());
    assertThat(Internals.attention(blocks[0])).isExactlyInstanceOf(CausalSelfAttention.class);
  }

  @Test
  void aShardOfTheHeadsIsRefused() {
    Config config = config(4, 2);
    config.setDistributedContext(DistributedContext.builder(config).setNumModelShards(2).build());
    assertThatIllegalArgumentException()
        .isThrownBy(() -> FlashJlama.install(llama(config)))
        .withMessageContaining("LlamaModel: its heads are divided");
  }

  @Test
  void aModelOfWhichJlamaLeavesHeadsOutIsRefused() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> FlashJlama.install(gemma(128)))
        .withMessageContaining("Gemma2Model: Jlama attends with only 4 of its 8 heads");
  }

  @Test
  void workingMemoryIn16BitsIsRefused() {
    Config config = config(2, 2);
    AbstractModel model =
        new LlamaModel(config, new RandomWeights(config), null, BF16, F32, Optional.empty());
    assertThatIllegalArgumentException()
        .isThrownBy(() -> FlashJlama.install(model))
        .withMessageContaining("its working memory is BF16; expected F32");
  }

  @Test
  void anotherVersionIsRefused() {
    assertThatIllegalStateException()
        .isThrownBy(() -> Internals.requireVersion("0.8.3"))
        .withMessage("flashattn cannot serve Jlama 0.8.3; expected 0.8.4");
  }
}
