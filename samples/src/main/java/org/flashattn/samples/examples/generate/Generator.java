package org.flashattn.samples.examples.generate;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.IntPredicate;
import java.util.function.ToIntFunction;

/** Continues prompts. It runs only the part of each that its cache does not hold already. */
final class Generator {
  private final Llama model;
  private final CachedAttention attention;
  private final ToIntFunction<float[]> sampler;

  /** The tokens whose keys and values are in the cache. */
  private final List<Integer> cached = new ArrayList<>();

  /**
   * What was written, and how fast.
   *
   * @param reused how many of the prompt's tokens were in the cache
   */
  record Answer(List<Integer> tokens, int reused, long readingNanos, long writingNanos) {}

  Generator(Llama model, CachedAttention attention, ToIntFunction<float[]> sampler) {
    this.model = model;
    this.attention = attention;
    this.sampler = sampler;
  }

  /** Hands each new token to {@code wantsMore}, and stops after {@code limit} at the latest. */
  Answer generate(int[] prompt, int limit, IntPredicate wantsMore) {
    long start = System.nanoTime();
    int reused = keepCommonStart(prompt);
    float[] state = run(Arrays.copyOfRange(prompt, reused, prompt.length));
    long promptEnd = System.nanoTime();
    List<Integer> tokens = new ArrayList<>();
    while (true) {
      int token = sampler.applyAsInt(model.logits(state)[0]);
      tokens.add(token);
      if (!wantsMore.test(token) || tokens.size() == limit) {
        return new Answer(tokens, reused, promptEnd - start, System.nanoTime() - promptEnd);
      }
      state = run(token);
    }
  }

  /**
   * A conversation does not simply grow: its template may rewrite earlier turns, as Qwen3's drops
   * their thinking, and an answer's text may split into other tokens than those that wrote it.
   */
  private int keepCommonStart(int[] prompt) {
    int most =
        Math.min(cached.size(), prompt.length - 1); // The last token must run, for its state.
    int common = 0;
    while (common < most && cached.get(common) == prompt[common]) {
      common++;
    }
    cached.subList(common, cached.size()).clear();
    attention.truncate(common);
    return common;
  }

  /** Returns the last token's hidden state. */
  private float[] run(int... tokens) {
    Arrays.stream(tokens).forEach(cached::add);
    return model.forward(tokens, attention)[tokens.length - 1];
  }
}
