package org.flashattn.samples.examples.generate;

import java.io.PrintWriter;
import java.util.List;
import org.flashattn.samples.cli.Text;

/**
 * Prints a model's reply to each prompt as it is written, and then its speed.
 *
 * @param ends the tokens that end a reply
 * @param ids whether to print tokens' numbers in place of their text
 */
record Replies(
    Generator generator,
    Tokenizer tokenizer,
    List<Integer> ends,
    boolean ids,
    PrintWriter out,
    PrintWriter err) {

  /** The most tokens in a reply, and what has set that number. */
  record Limit(int tokens, String cause) {}

  /** Returns the reply without its end token. */
  List<Integer> print(int[] prompt, Limit limit) {
    TextStream text = new TextStream(tokenizer, out, prompt[prompt.length - 1]);
    Generator.Answer answer =
        generator.generate(
            prompt,
            limit.tokens(),
            token -> {
              if (ids) {
                out.println(token);
              } else if (!ends.contains(token)) {
                text.add(token);
              }
              return !ends.contains(token) && !out.checkError();
            });
    if (!ids) {
      text.finish();
    }
    List<Integer> reply = answer.tokens().stream().filter(token -> !ends.contains(token)).toList();
    int read = prompt.length - answer.reused();
    int written = answer.tokens().size();
    err.println(
        Text.format(
            "Read %s%s at %.0f tokens/s, and wrote %d at %.1f tokens/s%s",
            Text.count(read, "token"),
            answer.reused() == 0 ? "" : " after " + answer.reused() + " in the cache",
            read * 1e9 / answer.readingNanos(),
            written,
            written * 1e9 / answer.writingNanos(),
            reply.size() == limit.tokens() ? ", up to " + limit.cause() : ""));
    return reply;
  }
}
