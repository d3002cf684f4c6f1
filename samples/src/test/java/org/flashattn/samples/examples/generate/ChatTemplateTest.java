package org.flashattn.samples.examples.generate;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.LocalDateTime;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

/** templates.json has what transformers renders for this prompt and time, or null if it fails. */
class ChatTemplateTest {
  private static final String PROMPT = " Größe 🌈 {{ 1 + 1 }} & {% x %}\r\n";
  private static final LocalDateTime NOW = LocalDateTime.of(2025, 9, 3, 15, 4, 5);

  @TempDir Path folder;

  @BeforeEach
  void nameTheTokens() throws IOException {
    writeSettings(Map.of("bos_token", Map.of("content", "<s>"), "eos_token", "</s>"));
  }

  static Stream<Arguments> rendered() throws IOException {
    return recorded()
        .filter(entry -> !entry.getValue().isJsonNull())
        .map(entry -> Arguments.of(entry.getKey(), entry.getValue().getAsString()));
  }

  static Stream<String> failed() throws IOException {
    return recorded().filter(entry -> entry.getValue().isJsonNull()).map(Map.Entry::getKey);
  }

  @ParameterizedTest
  @MethodSource("rendered")
  void rendersWhatTransformersRenders(String template, String expected) throws IOException {
    assertThat(render(template)).as(template).isEqualTo(expected);
  }

  @ParameterizedTest
  @MethodSource("failed")
  void failsWhereTransformersFails(String template) {
    assertThatIllegalArgumentException()
        .as(template)
        .isThrownBy(() -> render(template))
        .withMessageContainingAll("cannot apply the chat template", "--raw");
  }

  @ParameterizedTest
  @CsvSource(
      delimiterString = "=>",
      textBlock =
          """
          {{ raise_exception('100% no system role') }}       => 100% no system role
          {{ 'a' + pad_token }}                              => expected a String, found undefined
          {{ messages }}                                     => expected a String, found [
          {{ 1.5 }}                                          => a float is not supported
          {{ 'a' | safe }}                                   => |safe is not supported
          {{ 'a' is lower }}                                 => is lower is not supported
          {{ 'a,b'.split(',', 1) }}                          => .split is not supported
          {{ 'a'.getBytes() }}                               => .getBytes is not supported
          {{ messages | join(attribute='role') }}            => |join with a named argument
          {{ 'é' | tojson(ensure_ascii=true) }}              => |tojson with ensure_ascii
          {{ 'abc'[::2] }}                                   => a slice with a step
          {{ strftime_now('%U') }}                           => %U is not supported
          {{ dict(a=1) }}                                    => 'dict'
          {% raw %}a{% endraw %}                             => the tag raw is not supported
          {% for x in [1] %}{% break %}{% endfor %}          => the tag break is not supported
          {% for x in [1] if x %}{% endfor %}                => for with if or else
          {% for x in [] %}{% else %}{% endfor %}            => for with if or else
          {% for x in [1] %}{{ loop.previtem }}{% endfor %}  => previtem
          """)
  void namesTheCause(String template, String cause) {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> render(template))
        .withMessageContainingAll(cause, "--raw");
  }

  @Test
  void refusesJsonThatGsonWouldEscapeDifferently() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> render("{{ '\u2028' | tojson }}"))
        .withMessageContaining("U+2028");
  }

  @Test
  void dropsAByteOrderMark() throws IOException {
    assertThat(render("\uFEFF  {% if true %}\r\na{% endif %}")).isEqualTo("a");
  }

  @Test
  void takesTheFileOrElseTheDefaultInTheSettings() throws IOException {
    Map<String, String> other = Map.of("name", "tool_use", "template", "tools");
    writeSettings(Map.of("chat_template", List.of(other)));
    assertThatIllegalArgumentException()
        .isThrownBy(this::apply)
        .withMessageContaining("named default");
    writeSettings(
        Map.of("chat_template", List.of(other, Map.of("name", "default", "template", "a"))));
    assertThat(apply()).isEqualTo("a");
    writeSettings(Map.of("chat_template", "b\r\n{{ messages[0].content }}\r\n"));
    assertThat(apply()).isEqualTo("b\n" + PROMPT);
    assertThat(render("c")).isEqualTo("c");
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      textBlock =
          """
          {bos_token: a}                                                       | old,,
          {bos_token: a, added_tokens_decoder: {}}                             | a,,
          {tokenizer_class: LlamaTokenizer, eos_token: null}                   | old,,
          {eos_token: b, turn_token: c, add_bos_token: true}                   | old,b,c
          {extra_special_tokens: {turn_token: c}}                              | old,,c
          """)
  void findsTheNamedTokens(String settings, String expected) throws IOException {
    Files.writeString(
        folder.resolve("tokenizer_config.json"), JsonParser.parseString(settings).toString());
    TinyCheckpoint.writeJson(folder.resolve("special_tokens_map.json"), Map.of("bos_token", "old"));
    assertThat(render("{{ bos_token }},{{ eos_token }},{{ turn_token }}{{ add_bos_token }}"))
        .isEqualTo(expected);
  }

  @Test
  void doesNotGuessTheDefaultOfATokenizersClass() throws IOException {
    writeSettings(Map.of("tokenizer_class", "LlamaTokenizerFast", "eos_token", "a"));
    assertThat(render("{{ eos_token }}")).isEqualTo("a");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> render("{{ bos_token }}"))
        .withMessageContaining("tokenizer_config.json: bos_token is missing");
  }

  private static Stream<Map.Entry<String, JsonElement>> recorded() throws IOException {
    try (Reader file =
        new InputStreamReader(
            ChatTemplateTest.class.getResourceAsStream("templates.json"), UTF_8)) {
      return JsonParser.parseReader(file).getAsJsonObject().asMap().values().stream()
          .flatMap(group -> group.getAsJsonObject().entrySet().stream());
    }
  }

  private void writeSettings(Map<String, Object> settings) throws IOException {
    TinyCheckpoint.writeJson(folder.resolve("tokenizer_config.json"), settings);
  }

  private String render(String template) throws IOException {
    Files.writeString(folder.resolve("chat_template.jinja"), template);
    return apply();
  }

  private String apply() throws IOException {
    return ChatTemplate.apply(folder, List.of(new ChatTemplate.Message("user", PROMPT)), NOW);
  }
}
