package org.flashattn.samples.tools.bench;

import com.google.gson.GsonBuilder;
import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.samples.cli.Text;

/**
 * The table and the JSON file. Both grow a row at a time, so a run that is cut short keeps them.
 */
final class Report {
  private final PrintWriter out;
  private final PrintWriter err;
  private final Path jsonFile;
  private final String device;
  private final int total;
  private final int nameWidth;
  private final List<Map<String, Object>> timed = new ArrayList<>();
  private final List<Map<String, Object>> failed = new ArrayList<>();

  /** Takes null as {@code jsonFile} for the table alone. */
  Report(PrintWriter out, PrintWriter err, Path jsonFile, String device, List<Row> rows) {
    this.out = out;
    this.err = err;
    this.jsonFile = jsonFile;
    this.device = device;
    this.total = rows.size();
    this.nameWidth = rows.stream().mapToInt(row -> row.name().length()).max().orElse(1);
  }

  /** Also finds out whether the file can be written, before any time is spent. */
  void start() throws IOException {
    save();
    out.println(Text.count(total, "row") + " on " + device);
    printLine("", "row", Text.format("%10s %15s", "ms", "rate"));
  }

  void progress(int round, int rounds) {
    err.println("round " + round + " of " + rounds);
  }

  void add(Row row, double millis, Trial trial) throws IOException {
    Map<String, Object> fields = fields(row.name(), "ms", millis);
    trial.work().describe(millis, fields);
    fields.putAll(trial.figures());
    timed.add(fields);
    String rate = trial.work().rate(millis);
    printRow(row.name(), Text.format("%10.4f %15s  %s", millis, rate, trial.remarks()));
    save();
  }

  void fail(Row row, Exception failure) throws IOException {
    failed.add(fields(row.name(), "reason", Text.reason(failure)));
    printRow(row.name(), Text.format("%10s", "failed"));
    err.println(row.name() + ": " + Text.reason(failure));
    save();
  }

  boolean hasFailures() {
    return !failed.isEmpty();
  }

  private static Map<String, Object> fields(String name, String field, Object value) {
    Map<String, Object> fields = new LinkedHashMap<>();
    fields.put("name", name);
    fields.put(field, value);
    return fields;
  }

  private void printRow(String name, String rest) {
    printLine((timed.size() + failed.size()) + "/" + total, name, rest);
  }

  private void printLine(String count, String name, String rest) {
    String padding = " ".repeat(Math.max(0, nameWidth - name.length()));
    out.println(Text.format("%7s  %s%s %s", count, name, padding, rest).stripTrailing());
  }

  private void save() throws IOException {
    if (jsonFile == null) {
      return;
    }
    Map<String, Object> document = new LinkedHashMap<>();
    document.put("device", device);
    document.put("rows", timed);
    document.put("failed", failed);
    String json =
        new GsonBuilder().setPrettyPrinting().disableHtmlEscaping().create().toJson(document);
    Files.writeString(jsonFile, json + "\n");
  }
}
