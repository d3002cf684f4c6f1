package org.flashattn.plans;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.EnumMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.flashattn.Backend;
import org.flashattn.DeviceStream;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Test;

/** Holds the tables of docs/support.md, which Maven copies to the class path, against plans. */
class FeatureTableTest {
  @Test
  void everyRowHasCallsAndACellForEachBackEnd() throws IOException {
    Map<String, Map<Backend, String>> table = readTables();
    assertThat(table.keySet()).containsExactlyElementsOf(Features.all().keySet());
    assertThat(table.values())
        .allSatisfy(
            row -> {
              assertThat(row).containsOnlyKeys(Backend.values());
              assertThat(row.values()).isSubsetOf("tuned", "general", "exact", "refused");
            });
  }

  @OnEveryDevice
  void everyCellSaysWhatExplainDoes(Target target) throws IOException {
    Map<String, List<Features.Probe>> calls = Features.all();
    List<String> wrong = new ArrayList<>();
    readTables()
        .forEach(
            (name, row) -> {
              String cell = row.get(target.device().backend());
              try (DeviceStream stream = target.open()) {
                calls.getOrDefault(name, List.of()).stream()
                    .map(call -> find(call, stream))
                    .filter(found -> !found.cell().equals(cell))
                    .distinct()
                    .map(found -> "\"%s\" says %s, but: %s".formatted(name, cell, found))
                    .forEach(wrong::add);
              }
            });
    assertThat(wrong)
        .withFailMessage("docs/support.md is wrong on %s:%n%s", target, String.join("\n", wrong))
        .isEmpty();
  }

  /** A call that throws is one more wrong cell, and does not hide the others. */
  private static Finding find(Features.Probe call, DeviceStream stream) {
    try {
      return call.apply(stream);
    } catch (IllegalArgumentException | IllegalStateException e) {
      return new Finding("an error", e.toString());
    }
  }

  /** The rows of those tables whose second column is the CPU's, named as in {@link Features}. */
  private static Map<String, Map<Backend, String>> readTables() throws IOException {
    String page;
    try (InputStream resource = FeatureTableTest.class.getResourceAsStream("/support.md")) {
      assertThat(resource).as("support.md on the class path").isNotNull();
      page = new String(resource.readAllBytes(), UTF_8);
    }
    Map<String, Map<Backend, String>> rows = new LinkedHashMap<>();
    for (String block : page.split("(\r?\n){2,}", -1)) {
      List<List<String>> lines = block.lines().map(FeatureTableTest::cells).toList();
      if (lines.isEmpty() || lines.get(0).indexOf("CPU") != 1) {
        continue;
      }
      List<String> head = lines.get(0);
      for (List<String> line : lines.subList(2, lines.size())) {
        Map<Backend, String> row = new EnumMap<>(Backend.class);
        for (int column = 1; column < line.size(); column++) {
          String backend = head.get(column).replaceFirst(" .*", "").toUpperCase(Locale.ROOT);
          row.put(Backend.valueOf(backend), line.get(column));
        }
        assertThat(rows.put(head.get(0) + ": " + line.get(0), row)).as("a repeated row").isNull();
      }
    }
    return rows;
  }

  private static List<String> cells(String line) {
    return Arrays.stream(line.split("\\|", -1))
        .map(String::strip)
        .filter(cell -> !cell.isEmpty())
        .toList();
  }
}
