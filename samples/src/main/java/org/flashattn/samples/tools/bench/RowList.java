package org.flashattn.samples.tools.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.flashattn.Backend;
import org.flashattn.Precision;

/** Reads benchmarks/rows.txt, which the jar holds, and which the peers' script reads too. */
final class RowList {
  /** GROUP | NAME (MORE) | PEERS. */
  private static final Pattern LINE =
      Pattern.compile("(\\S+) *\\| *([^|()]+?) *(?:\\(([^|()]+)\\))? *\\|[^|]*");

  private static final Pattern CHOICE = Pattern.compile("\\{([^}]*)}");

  private RowList() {}

  /** Takes null if there is no recording. The recorded rows can then only be listed. */
  static List<Row> read(Recording recording) throws IOException {
    try (InputStream file = RowList.class.getResourceAsStream("rows.txt")) {
      return new String(file.readAllBytes(), UTF_8)
          .lines()
          .map(String::strip)
          .filter(line -> !line.isEmpty() && !line.startsWith("#"))
          .flatMap(RowList::expand)
          .map(line -> parse(line, recording))
          .toList();
    }
  }

  /** A line for each combination of its choices. */
  static Stream<String> expand(String line) {
    Matcher choice = CHOICE.matcher(line);
    if (!choice.find()) {
      return Stream.of(line);
    }
    return Arrays.stream(choice.group(1).split(",", -1))
        .flatMap(
            one -> expand(line.substring(0, choice.start()) + one + line.substring(choice.end())));
  }

  static Row parse(String line, Recording recording) {
    try {
      Matcher parts = LINE.matcher(line);
      if (!parts.matches()) {
        throw new IllegalArgumentException("expected GROUP | NAME (MORE) | PEERS");
      }
      String name = recording == null ? parts.group(2) : recording.rename(parts.group(2));
      Words words = new Words(name + " " + Objects.requireNonNullElse(parts.group(3), ""));
      Optional<Backend> backend = words.find("sm80").map(word -> Backend.SM80);
      Row row = new Row(parts.group(1), name, words.has("cpu"), backend, setup(words, recording));
      words.finish();
      return row;
    } catch (IllegalArgumentException e) {
      throw new IllegalArgumentException("the row '" + line + "': " + e.getMessage(), e);
    }
  }

  private static Row.Setup setup(Words words, Recording recording) {
    String kind = words.take(".+").group();
    return switch (kind) {
      case "fwd", "ragged" -> ForwardRows.prompt(words, recording);
      case "precision-exact",
          "precision-bf16",
          "precision-fp16",
          "precision-int8",
          "precision-fp8" ->
          ForwardRows.withPrecision(words, precision(kind), recording);
      case "int8", "fp8" -> ForwardRows.onCodes(words, precision(kind));
      case "decode" -> ForwardRows.decoding(words);
      case "step" -> StepRow.setup(words);
      case "length" -> ForwardRows.atLength(words);
      case "memory" -> ForwardRows.memory(words);
      case "bwd" -> BackwardRows.setup(words);
      case "mla" -> LatentRows.setup(words);
      case "softmax" -> SoftmaxRows.setup(words);
      case "append" -> AppendRow.setup(words);
      case "copy" -> CopyRow.setup(words);
      case "launch" -> LaunchRow.setup(words);
      default -> throw new IllegalArgumentException("no kind of row is called '" + kind + "'");
    };
  }

  private static Precision precision(String kind) {
    return Precision.valueOf(kind.replace("precision-", "").toUpperCase(Locale.ROOT));
  }
}
