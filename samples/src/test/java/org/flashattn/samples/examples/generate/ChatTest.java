package org.flashattn.samples.examples.generate;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Device;
import org.flashattn.samples.Run;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Each turn must give what a run from an empty cache gives for the conversation so far. */
class ChatTest {
  private static final int ANSWER = 12;
  private static final List<String> MESSAGES = List.of("Größe? ".repeat(8), "{{ 1 + 1 }}", "Why?");
  private static final String INPUT = String.join("\n", MESSAGES) + "\n";

  private final TinyCheckpoint checkpoint = new TinyCheckpoint();

  @TempDir Path folder;

  @BeforeEach
  void saveAModel() throws IOException {
    // These logits are all 0, so the model writes ASCII, whose text gives the same tokens again.
    for (int token = 128; token < TinyCheckpoint.VOCABULARY; token++) {
      Arrays.fill(checkpoint.tensors.get("lm_head.weight")[token], 0);
    }
    save("m.content");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void readsOnlyWhatEachTurnAdds(Device device) {
    Run run = assertMatchesFreshRuns("--cache fp32 --device " + device, true);
    // The last token of an answer has not run when the next turn begins.
    assertThat(run.err())
        .containsSubsequence(
            "Read 88 tokens at",
            "Read 29 tokens after 99 in the cache",
            "Read 22 tokens after 139 in the cache");
  }

  @ParameterizedTest
  @ValueSource(strings = {"", " --select moba --block 64 --top 2"})
  void dropsFromTheCacheWhatTheTemplateRewrites(String selection) throws IOException {
    save("m.content if m.role == 'user' else '…'");
    Run run = assertMatchesFreshRuns("--cache fp32" + selection, false);
    assertThat(run.err()).contains("after 88 in the cache");
  }

  @Test
  void keepsTheWindowsOfAQwen3() throws IOException {
    checkpoint.addHeadNorms();
    checkpoint.config.put("use_sliding_window", true);
    checkpoint.config.put("sliding_window", 20);
    checkpoint.config.put("max_window_layers", 1);
    save("m.content if m.role == 'user' else '…'");
    assertMatchesFreshRuns("--cache fp32", false);
  }

  @Test
  void anEndTokenIsNoPartOfTheAnswer() throws IOException {
    int fifth = chat("--cache fp32", INPUT).out().charAt(4);
    checkpoint.config.put("eos_token_id", fifth);
    save("m.content");
    assertThat(assertMatchesFreshRuns("--cache fp32", true).out())
        .doesNotContain(Character.toString(fifth));
  }

  @Test
  void takesInputAsEditorsSaveItAndAPromptAsTheFirstMessage() {
    String expected = chat("--ids", INPUT).out();
    assertThat(expected).hasLineCount(3 * (ANSWER + 1));
    assertThat(chat("--ids", "\uFEFF" + String.join("\r\n \r\n", MESSAGES)).out())
        .isEqualTo(expected);
    String rest = INPUT.substring(INPUT.indexOf('\n'));
    assertThat(chat("--ids", rest, MESSAGES.get(0)).out()).isEqualTo(expected);
  }

  @Test
  void refusesInputThatIsNotUtf8() {
    Run run = run(INPUT.getBytes(ISO_8859_1), "--chat");
    assertThat(run.status()).isEqualTo(1);
    assertThat(run.err()).contains("standard input is not UTF-8");
  }

  @Test
  void saysWhenTheConversationIsFull() {
    Run run = run(INPUT.getBytes(UTF_8), "--chat --ids --context 133");
    assertThat(run.status()).isEqualTo(1);
    assertThat(run.out()).hasLineCount(ANSWER + 1 + 5 + 1);
    assertThat(run.err())
        .containsSubsequence("wrote 5", "up to --context", "the conversation has 154", "--context");
  }

  private Run assertMatchesFreshRuns(String options, boolean showsAnswers) {
    StringBuilder prompt = new StringBuilder();
    StringBuilder expected = new StringBuilder();
    for (String message : MESSAGES) {
      prompt.append("user:").append(message).append("|assistant:");
      Run fresh = run(new byte[0], options + " --raw", prompt);
      fresh.assertSucceeded();
      String line = fresh.out();
      expected.append(line).append(System.lineSeparator());
      String answer = line.substring(0, line.length() - System.lineSeparator().length());
      prompt.append(showsAnswers ? answer : "…").append('|');
    }
    Run run = chat(options, INPUT);
    assertThat(run.out()).isEqualTo(expected.toString());
    return run;
  }

  private void save(String content) throws IOException {
    Files.writeString(
        checkpoint.save(folder, 1).resolve(ChatTemplate.FILE),
        "{% for m in messages %}{{ m.role }}:{{ " + content + " }}|{% endfor %}assistant:");
  }

  private Run chat(String options, String input, Object... more) {
    Run run = run(input.getBytes(UTF_8), options + " --chat", more);
    run.assertSucceeded();
    return run;
  }

  private Run run(byte[] input, String options, Object... more) {
    Object[] command = {"generate", "--model", folder, "--max-tokens", ANSWER};
    InputStream original = System.in;
    System.setIn(new ByteArrayInputStream(input));
    try {
      return Run.of(
          Stream.of(command, options.split(" ", -1), more).flatMap(Arrays::stream).toArray());
    } finally {
      System.setIn(original);
    }
  }
}
