package org.flashattn;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.SavedSequence.Facts;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.internal.safetensors.SafetensorsWriter;
import org.flashattn.peer.FlashAttn;

/** A {@link SavedSequence} as a safetensors file. docs/serving.md specifies the format. */
final class SequenceFile {
  private static final String FORMAT = "flashattn.sequence";
  private static final String VERSION = "1";

  private SequenceFile() {}

  static void write(Path path, Facts facts, Map<String, Tensor> tensors) throws IOException {
    requireGson();
    Map<String, String> metadata = new LinkedHashMap<>();
    metadata.put("format", FORMAT);
    metadata.put("version", VERSION);
    metadata.put("length", String.valueOf(facts.length()));
    metadata.put("appended", String.valueOf(facts.appended()));
    if (facts.scope() != null) {
      metadata.put("scope", facts.scope());
    }
    metadata.put("layers", String.valueOf(facts.layers().size()));
    for (int layer = 0; layer < facts.layers().size(); layer++) {
      metadata.put("layers." + layer, facts.layers().get(layer));
    }
    SafetensorsWriter.write(path, tensors, metadata);
  }

  static SavedSequence read(Path path) throws IOException {
    requireGson();
    try (SafetensorsReader file = SafetensorsReader.open(path)) {
      return SavedSequence.create(
          factsOf(file.metadata()),
          /* origin= */ null,
          saved -> {
            for (String name : file.tensors().keySet()) {
              saved.tensors().put(name, file.load(name, saved.host()));
            }
          });
    } catch (IllegalArgumentException e) {
      throw new IOException(e.getMessage(), e);
    }
  }

  private static Facts factsOf(Map<String, String> metadata) throws IOException {
    requireEntry(metadata, "format", FORMAT);
    requireEntry(metadata, "version", VERSION);
    int length = count(metadata, "length", FlashAttn.FLASHATTN_MAX_COUNT);
    List<String> layers = new ArrayList<>();
    for (int count = count(metadata, "layers", FlashAttn.FLASHATTN_MAX_COUNT);
        layers.size() < count; ) {
      layers.add(entry(metadata, "layers." + layers.size()));
    }
    return new Facts(length, count(metadata, "appended", length), metadata.get("scope"), layers);
  }

  private static String entry(Map<String, String> metadata, String key) throws IOException {
    if (!metadata.containsKey(key)) {
      throw new IOException(
          "the file's metadata has no '%s'; expected a saved sequence".formatted(key));
    }
    return metadata.get(key);
  }

  private static void requireEntry(Map<String, String> metadata, String key, String expected)
      throws IOException {
    if (!entry(metadata, key).equals(expected)) {
      throw new IOException(
          "the file's %s is '%s'; expected '%s'".formatted(key, metadata.get(key), expected));
    }
  }

  private static int count(Map<String, String> metadata, String key, int most) throws IOException {
    String text = entry(metadata, key);
    if (!text.matches("[0-9]{1,10}") || Long.parseLong(text) > most) {
      throw new IOException("the file's %s is '%s'; expected 0 to %s".formatted(key, text, most));
    }
    return Integer.parseInt(text);
  }

  private static void requireGson() {
    try {
      // This class is as new as the methods that the reader calls.
      Class.forName("com.google.gson.Strictness");
    } catch (ClassNotFoundException e) {
      throw new IllegalStateException(
          "files need Gson 2.11 or later; add the dependency com.google.code.gson:gson, and in a module 'requires com.google.gson'",
          e);
    }
  }
}
