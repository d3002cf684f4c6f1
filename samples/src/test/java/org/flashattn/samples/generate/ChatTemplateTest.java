package org.flashattn.samples.generate;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class ChatTemplateTest {
  @TempDir Path folder;

  @Test
  void wrapsThePromptWithoutInterpretingIt() throws IOException {
    String template =
        """
        {{- bos_token }}
        {%- if not tools is defined %}
            {%- set tools = none %}
        {%- endif %}
        {%- if tools is not none %}tools{% endif %}
        {% for message in messages %}
            {{- '<' + message['role'] + '>\\n' + message.content | trim + eos_token }}
        {% endfor %}
        {% if add_generation_prompt %}
            {{- '<assistant>\\n' }}
        {%- endif %}
        """;
    TinyCheckpoint.writeJson(
        folder.resolve("tokenizer_config.json"),
        Map.of(
            "chat_template", template, "bos_token", Map.of("content", "<s>"), "eos_token", "</s>"));
    assertThat(ChatTemplate.apply(folder, " {{ 1 + 1 }} & {% x %} "))
        .isEqualTo("<s><user>\n{{ 1 + 1 }} & {% x %}</s>\n<assistant>\n");
  }

  @ParameterizedTest
  @ValueSource(strings = {"{{ raise_exception('no') }}", "{% for %}", "{% include 'other' %}"})
  void refusesATemplateThatFails(String template) throws IOException {
    Files.writeString(folder.resolve("chat_template.jinja"), template);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> ChatTemplate.apply(folder, "hello"))
        .withMessageContaining("--raw");
  }
}
