package org.flashattn.internal.safetensors;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.TreeMap;

/** Makes safetensors files for tests, without the writer under test. */
public final class FileBuilder {
  private final Map<String, Object> header = new LinkedHashMap<>();
  private final Map<String, String> metadata = new LinkedHashMap<>();
  private final ByteArrayOutputStream data = new ByteArrayOutputStream();

  public FileBuilder option(String name, String value) {
    metadata.put(name, value);
    header.put("__metadata__", metadata);
    return this;
  }

  public FileBuilder floats(String name, float[] values, long... shape) {
    ByteBuffer bytes = ByteBuffer.allocate(values.length * Float.BYTES).order(LITTLE_ENDIAN);
    bytes.asFloatBuffer().put(values);
    return tensor(name, "F32", bytes.array(), shape);
  }

  public FileBuilder longs(String name, long... values) {
    ByteBuffer bytes = ByteBuffer.allocate(values.length * Long.BYTES).order(LITTLE_ENDIAN);
    bytes.asLongBuffer().put(values);
    return tensor(name, "I64", bytes.array(), values.length);
  }

  public FileBuilder tensor(String name, String dtype, byte[] bytes, long... shape) {
    int[] offsets = {data.size(), data.size() + bytes.length};
    // Sorted, so that the same calls give the same bytes in every JVM.
    header.put(
        name, new TreeMap<>(Map.of("dtype", dtype, "shape", shape, "data_offsets", offsets)));
    data.writeBytes(bytes);
    return this;
  }

  public Path save(Path path) throws IOException {
    Files.createDirectories(path.getParent());
    return Files.write(path, toBytes());
  }

  public byte[] toBytes() {
    return bytes(new Gson().toJson(header), data.toByteArray());
  }

  static byte[] bytes(String header, byte[] data) {
    byte[] json = header.getBytes(UTF_8);
    ByteBuffer file = ByteBuffer.allocate(Long.BYTES + json.length + data.length);
    return file.order(LITTLE_ENDIAN).putLong(json.length).put(json).put(data).array();
  }
}
