package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.nio.file.Path;
import java.time.LocalDateTime;
import java.time.ZoneId;
import java.util.ArrayList;
import java.util.List;
import org.flashattn.samples.examples.generate.ChatTemplate.Message;

/** The messages so far, and the prompt that they make. */
final class Conversation {
  private final Path folder;
  private final Tokenizer tokenizer;
  private final List<Message> messages = new ArrayList<>();

  /** A template may print the time, and if that moved, the cache could not be reused. */
  private final LocalDateTime start = LocalDateTime.now(ZoneId.systemDefault());

  Conversation(Path folder, Tokenizer tokenizer) {
    this.folder = folder;
    this.tokenizer = tokenizer;
  }

  /** Adds the user's message, and returns the tokens of the whole conversation. */
  int[] ask(String text) throws IOException {
    messages.add(new Message("user", text));
    return tokenizer.encode(ChatTemplate.apply(folder, messages, start), false);
  }

  void answer(List<Integer> tokens) {
    messages.add(new Message("assistant", tokenizer.decode(tokens)));
  }
}
