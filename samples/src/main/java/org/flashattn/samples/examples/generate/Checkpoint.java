package org.flashattn.samples.examples.generate;

import java.io.Closeable;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.ElementType;
import org.flashattn.internal.safetensors.MalformedFileException;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.internal.safetensors.StoredTensor;

/** A checkpoint's tensors, in one file or in shards. Each is taken once. */
final class Checkpoint implements Weights, Closeable {
  static final String SINGLE_FILE = "model.safetensors";
  static final String INDEX = SINGLE_FILE + ".index.json";

  private final Path folder;
  private final DeviceStream stream;
  private final List<SafetensorsReader> files = new ArrayList<>();
  private final Map<String, SafetensorsReader> remaining = new TreeMap<>();

  Checkpoint(Path folder, DeviceStream stream) throws IOException {
    this.folder = folder;
    this.stream = stream;
    try {
      for (String name : fileNames(folder)) {
        open(folder.resolve(name));
      }
    } catch (IOException | RuntimeException e) {
      close();
      throw e;
    }
  }

  /** Lists the shards that a folder's index names, or the single file if it has no index. */
  static Set<String> fileNames(Path folder) throws IOException {
    if (!Files.exists(folder.resolve(INDEX))) {
      return Set.of(SINGLE_FILE);
    }
    Settings shards = Settings.read(folder.resolve(INDEX)).object("weight_map");
    Set<String> names = new TreeSet<>();
    for (String tensor : shards.keys()) {
      String name = shards.text(tensor, "");
      if (!name.matches("[\\w.-]+\\.safetensors")) {
        throw shards.refuse(tensor, "the name of a .safetensors file in the same folder");
      }
      names.add(name);
    }
    return names;
  }

  private void open(Path path) throws IOException {
    try {
      SafetensorsReader file = SafetensorsReader.open(path);
      files.add(file);
      file.tensors().keySet().forEach(name -> remaining.put(name, file));
    } catch (MalformedFileException e) {
      throw new IOException(path + ": " + e.getMessage(), e);
    }
  }

  @Override
  public boolean has(String name) {
    return remaining.containsKey(name);
  }

  @Override
  public Tensor take(String name, Tensor into) throws IOException {
    SafetensorsReader file = remaining.remove(name);
    if (file == null) {
      throw fault(name, "is missing");
    }
    StoredTensor stored = file.tensor(name);
    if (!List.of(ElementType.F32, ElementType.F16, ElementType.BF16).contains(stored.type())) {
      throw fault(name, "is " + stored.type() + "; expected F32, F16 or BF16");
    }
    List<Long> expected = Arrays.stream(into.shape()).boxed().toList();
    if (!stored.shape().equals(expected)) {
      throw fault(name, "has shape " + stored.shape() + "; config.json implies " + expected);
    }
    try (Tensor loaded = file.load(name, stream)) {
      return into.copyFrom(loaded);
    }
  }

  /** A tensor that the model has not taken belongs to something that it does not implement. */
  void checkAllTaken() {
    for (String name : remaining.keySet()) {
      // Older checkpoints store these, which follow from config.json.
      if (!name.endsWith(".rotary_emb.inv_freq")) {
        throw fault(name, "is no part of the model that config.json describes");
      }
    }
  }

  private IllegalArgumentException fault(String name, String problem) {
    return new IllegalArgumentException(folder + ": tensor '" + name + "' " + problem);
  }

  @Override
  public void close() throws IOException {
    for (SafetensorsReader file : files) {
      file.close();
    }
  }
}
