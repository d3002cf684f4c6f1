package org.flashattn.samples.examples.generate;

import static org.flashattn.samples.examples.generate.JinjaValues.NONE;
import static org.flashattn.samples.examples.generate.JinjaValues.require;

import com.google.common.collect.Lists;
import com.hubspot.jinjava.Jinjava;
import com.hubspot.jinjava.JinjavaConfig;
import com.hubspot.jinjava.LegacyOverrides;
import com.hubspot.jinjava.interpret.Context;
import com.hubspot.jinjava.interpret.JinjavaInterpreter;
import com.hubspot.jinjava.lib.tag.ForTag;
import com.hubspot.jinjava.tree.TagNode;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.regex.MatchResult;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Jinjava, set up to render as Jinja2 does in transformers. */
final class Jinja extends JinjavaInterpreter {
  private static final String STRING = "'(?:[^'\\\\]|\\\\.)*+'|\"(?:[^\"\\\\]|\\\\.)*+\"";
  private static final Pattern MARKUP =
      Pattern.compile(
          ("(?dms)\\{\\{(?:" + STRING + "|(?!}}).)*+}}") // An expression, or else
              + "|(?:^[ \t]*(?!\\{.\\+))?\\{[%#](-?)\\+?" // lstrip_blocks,
              + ("(?:(?<=%|%[-+])\\s*(\\w+)((?:" + STRING + "|(?![-+]?%}).)*+)") // a tag
              + "|(?<=#|#[-+]).*?(?=[-+]?#}))" // or a comment,
              + "\\+?(-?)[%#]}(?:(?<!\\+..)\n)?"); // and trim_blocks.
  private static final String FUNCTIONS =
      "{% macro raise_exception(message) %}{{ message | raise }}{% endmacro %}"
          + "{% macro strftime_now(format) %}{{ strftime_now.strftime(format) }}{% endmacro %}";
  private static final JinjavaConfig CONFIG =
      JinjavaConfig.newBuilder()
          .withLegacyOverrides(
              LegacyOverrides.newBuilder()
                  .withEvaluateMapKeys(true)
                  .withUseNaturalOperatorPrecedence(true)
                  .withParseWhitespaceControlStrictly(true)
                  .withUseTrimmingForNotesAndExpressions(true)
                  .build())
          .withNestedInterpretationEnabled(false)
          .withEnableRecursiveMacroCalls(true)
          .withMaxMacroRecursionDepth(50)
          .withRangeLimit(100_000)
          .build();

  private Jinja(Jinjava engine, Map<String, Object> variables) {
    super(engine, new Context(engine.getGlobalContext(), variables), CONFIG);
    getContext().registerTag(new For());
    getContext().putAll(Map.of("none", NONE, "None", NONE, "raise_exception", true));
  }

  /** The variable strftime_now holds the time. The root cause of a failure says why. */
  static String apply(String template, Map<String, Object> variables) {
    Jinja jinja = new Jinja(JinjaParser.engine(), variables);
    Matcher tags = MARKUP.matcher(template.replaceAll("\r\n?", "\n").replaceFirst("\n\\z", ""));
    String text = jinja.render(FUNCTIONS + tags.replaceAll(t -> Matcher.quoteReplacement(tag(t))));
    if (!jinja.getErrors().isEmpty()) {
      var error = jinja.getErrors().get(0);
      throw new IllegalArgumentException(error.getMessage(), error.getException());
    }
    return text;
  }

  /** Writes a tag or a comment without the space around it, which Jinjava would trim wrongly. */
  private static String tag(MatchResult tag) {
    String name = tag.group(2) == null ? "#" : tag.group(2);
    String code =
        switch (name) {
          case "#" -> "do 0";
          case "generation" -> "autoescape false"; // Only for its scope
          case "endgeneration" -> "endautoescape";
          case "if", "elif" -> name + " true if " + tag.group(3) + " else false"; // Python's truth
          case "else", "endif", "for", "endfor", "set", "endset", "macro", "endmacro" ->
              name + tag.group(3);
          default -> "do 'the tag " + name + " is not supported' | raise";
        };
    return tag.group(1) == null
        ? tag.group()
        : "{%" + tag.group(1) + " " + code + " " + tag.group(4) + "%}";
  }

  @Override
  public String getAsString(Object value) {
    return JinjaValues.text(value);
  }

  @Override
  public Object resolveELExpression(String expression, int line) {
    Map<String, Object> scope = getContext().getScope();
    // Jinjava looks past a null to the outer scopes, but reads an empty Optional as null.
    scope.replaceAll((name, value) -> value == null ? Optional.empty() : value);
    if (scope.containsKey("varargs")) { // A macro must not see its caller's variables.
      Context top = getContext().getPenultimateParent();
      getContext().keySet().forEach(key -> scope.putIfAbsent(key, top.get(key, Optional.empty())));
    }
    return super.resolveELExpression(expression, line);
  }

  @SuppressWarnings("serial")
  private static final class For extends ForTag {
    @Override
    public String renderForCollection(
        TagNode tag, JinjavaInterpreter in, List<String> names, Object items) {
      boolean hasElse = tag.getChildren().stream().anyMatch(n -> n.getName().equals("else"));
      require(!hasElse && !tag.getHelpers().matches("(?s).*\\sif\\s.*"), "for with if or else");
      // Jinjava would keep what one pass has set for the next.
      var passes =
          Lists.transform(
              JinjaValues.items(items),
              item -> {
                in.getContext().getScope().keySet().retainAll(List.of(LOOP));
                return item;
              });
      return super.renderForCollection(tag, in, names, passes);
    }
  }
}
