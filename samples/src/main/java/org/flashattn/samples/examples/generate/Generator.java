package org.flashattn.samples.examples.generate;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import java.util.function.IntPredicate;
import java.util.function.ToIntFunction;

/** Continues prompts. It runs only the part of each that its cache does not hold already. */
final class Generator {
  private final Llama model;
  private final CachedAttention attention;
  private final Runnable decoder;
  private final Optional<ToIntFunction<float[]>> sampler;
  private final float[] logits;

  /** The tokens whose keys and values are in the cache. */
  private final List<Integer> cached = new ArrayList<>();

  /**
   * What was written, and how fast.
   *
   * @param reused how many of the prompt's tokens were in the cache
   */
  record Answer(List<Integer> tokens, int reused, long readingNanos, long writingNanos) {}

  /** Without a sampler, it takes the likeliest tokens. */
  Generator(Llama model, CachedAttention attention, Optional<ToIntFunction<float[]>> sampler) {
    this.model = model;
    this.attention = attention;
    this.sampler = sampler;
    logits = new float[model.config().vocabulary()];
    decoder = model.decoder(attention);
  }

  /** Hands each new token to {@code wantsMore}, and stops after {@code limit} at the latest. */
  Answer generate(int[] prompt, int limit, IntPredicate wantsMore) {
    long start = System.nanoTime();
    int reused = keepCommonStart(prompt);
    int row = read(prompt, reused);
    long promptEnd = System.nanoTime();
    List<Integer> tokens = new ArrayList<>();
    boolean goesOn = true;
    while (goesOn) {
      pick(row);
      row = 0;
      // The next step is queued before the host sees its token, which keeps a GPU busy.
      boolean runsAhead = tokens.size() + 1 < limit;
      if (runsAhead) {
        decoder.run();
      }
      int token = model.picked();
      tokens.add(token);
      if (runsAhead) {
        cached.add(token);
      }
      goesOn = wantsMore.test(token) && runsAhead;
    }
    return new Answer(tokens, reused, promptEnd - start, System.nanoTime() - promptEnd);
  }

  private void pick(int after) {
    if (sampler.isEmpty()) {
      model.pickLikeliest(after);
    } else {
      model.logits(after, logits);
      model.pick(sampler.get().applyAsInt(logits));
    }
  }

  /**
   * A conversation does not simply grow: its template may rewrite earlier turns, as Qwen3's drops
   * their thinking, and an answer's text may split into other tokens than those that wrote it.
   */
  private int keepCommonStart(int[] prompt) {
    int most =
        Math.min(cached.size(), prompt.length - 1); // The last token must run, for its logits.
    int common = 0;
    while (common < most && cached.get(common) == prompt[common]) {
      common++;
    }
    cached.subList(common, cached.size()).clear();
    attention.truncate(common);
    return common;
  }

  /** Runs a prompt from an index on, and returns its last token's index in the last pass. */
  private int read(int[] prompt, int from) {
    int[] pass = {};
    for (int first = from; first < prompt.length; first += pass.length) {
      int end = Math.min(prompt.length, first + SelfAttention.MAX_TOKENS);
      pass = Arrays.copyOfRange(prompt, first, end);
      model.forward(pass, attention);
      Arrays.stream(pass).forEach(cached::add);
    }
    model.synchronize();
    return pass.length - 1;
  }
}
