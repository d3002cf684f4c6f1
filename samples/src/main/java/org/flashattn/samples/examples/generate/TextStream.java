package org.flashattn.samples.examples.generate;

import java.io.PrintWriter;
import java.util.ArrayList;
import java.util.List;

/**
 * Prints tokens as they come. A token may end inside a character, which then waits for the rest.
 */
final class TextStream {
  private static final String INCOMPLETE = "\uFFFD";

  private final Tokenizer tokenizer;
  private final PrintWriter out;

  /** The tokens last printed, which decide whether a space comes next, then the waiting ones. */
  private final List<Integer> tokens = new ArrayList<>();

  private int printed;

  TextStream(Tokenizer tokenizer, PrintWriter out, int lastOfPrompt) {
    this.tokenizer = tokenizer;
    this.out = out;
    if (!tokenizer.decode(List.of(lastOfPrompt)).endsWith(INCOMPLETE)) {
      tokens.add(lastOfPrompt);
      printed = 1;
    }
  }

  void add(int token) {
    tokens.add(token);
    String text = waitingText();
    if (!text.isEmpty() && !text.endsWith(INCOMPLETE)) {
      out.print(text);
      out.flush();
      tokens.subList(0, printed).clear();
      printed = tokens.size();
    }
  }

  void finish() {
    out.println(waitingText());
  }

  private String waitingText() {
    String before = tokenizer.decode(tokens.subList(0, printed));
    String all = tokenizer.decode(tokens);
    return all.substring(Math.min(before.length(), all.length()));
  }
}
