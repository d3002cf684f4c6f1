package org.flashattn.samples.generate;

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
          {{ raise_exception('no system role') }}     => no system role
          {{ 'a' + pad_token }}                       => pad_token is undefined
          {{ 'a' + 1 }}                               => cannot compute string + integer
          {% if a b %}{% endif %}                     => found 'b'; expected '%}'
          {% with a = 1 %}{% endwith %}               => the tag with is not supported
          {{ 'a' | wordwrap }}                        => the filter wordwrap is not supported
          {{ 'a' is lower }}                          => the test lower is not supported
          {{ 'a'.zfill(3) }}                          => the string method zfill is not supported
          {{ [1].index(1) }}                          => list.index is not supported
          {{ (1).real }}                              => integer.real is not supported
          {{ joiner is defined }}                     => joiner is not supported
          {{ strftime_now('%U') }}                    => %U in strftime_now is not supported
          {{ '%5d' % 1 }}                             => the format %5d is not supported
          {{ '{:>5}'.format(1) }}                     => the format {:>5} is not supported
          {{ '%s' | format(a=1) }}                    => format cannot take the argument a
          {{ 'a'.find('a', 1) }}                      => find takes at most 1 argument
          {{ range(2) }}                              => printing a range is not supported
          {{ 2 ** 62 * 4 }}                           => long overflow
          {{ 1.5 // 1 }}                              => // on floats is not supported
          {{ '1_0' | int }}                           => reading 1_0 as a number is not supported
          {{ 'a' | safe | upper }}                    => found safe string
          {{ 'a' | safe | last }}                     => found safe string
          """)
  void namesTheLineAndTheCause(String template, String cause) {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> render("{% if true %}\r\n{{ 'a\nb' }}" + template + "\n{% endif %}"))
        .withMessageContaining("line 3: " + cause);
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
    return ChatTemplate.apply(folder, PROMPT, NOW);
  }
}
