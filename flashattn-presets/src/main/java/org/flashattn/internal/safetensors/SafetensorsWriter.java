package org.flashattn.internal.safetensors;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;
import static java.nio.file.StandardOpenOption.CREATE_NEW;
import static java.nio.file.StandardOpenOption.WRITE;

import com.google.gson.Gson;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.attribute.FileAttribute;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import org.flashattn.Tensor;

/** Saves tensors as a safetensors file. */
public final class SafetensorsWriter {
  private SafetensorsWriter() {}

  /**
   * Writes tensors of any strides and device. The file appears whole or not at all, and replaces
   * one that is there.
   */
  public static void write(Path path, Map<String, Tensor> tensors, Map<String, String> metadata)
      throws IOException {
    // Wider types go first, which keeps every tensor aligned.
    List<String> names = new ArrayList<>(tensors.keySet());
    names.sort(
        Comparator.comparingInt((String name) -> -tensors.get(name).type().bits())
            .thenComparing(Comparator.naturalOrder()));
    Path partial = path.resolveSibling("." + UUID.randomUUID() + ".partial");
    // deleteOnExit would keep every name for the life of a server, so it is left until the exit. It
    // acts after all hooks, of which one may be waiting for this write.
    Thread cleanUp = new Thread(() -> partial.toFile().deleteOnExit());
    unlessExiting(() -> Runtime.getRuntime().addShutdownHook(cleanUp));
    try {
      try (FileChannel file =
          FileChannel.open(partial, Set.of(CREATE_NEW, WRITE), permissionsOf(path))) {
        writeFully(file, header(names, tensors, metadata));
        for (String name : names) {
          writeData(file, tensors.get(name));
        }
        // Or a crash could leave the new name on data that never reached the disk.
        file.force(/* metaData= */ false);
      }
      Files.move(partial, path, ATOMIC_MOVE);
    } finally {
      unlessExiting(() -> Runtime.getRuntime().removeShutdownHook(cleanUp));
      Files.deleteIfExists(partial);
    }
  }

  /** So that a private file is not replaced by one that others can read. */
  private static FileAttribute<?>[] permissionsOf(Path path) throws IOException {
    try {
      return new FileAttribute<?>[] {
        PosixFilePermissions.asFileAttribute(Files.getPosixFilePermissions(path))
      };
    } catch (NoSuchFileException | UnsupportedOperationException none) {
      return new FileAttribute<?>[0];
    }
  }

  private static void unlessExiting(Runnable changeOfHooks) {
    try {
      changeOfHooks.run();
    } catch (IllegalStateException exiting) {
      // The hooks are running, and this write may be part of one.
    }
  }

  private static ByteBuffer header(
      List<String> names, Map<String, Tensor> tensors, Map<String, String> metadata) {
    Map<String, Object> entries = new LinkedHashMap<>();
    if (!metadata.isEmpty()) {
      entries.put(Header.METADATA, metadata);
    }
    long begin = 0;
    for (String name : names) {
      Tensor tensor = tensors.get(name);
      ElementType type = ElementType.of(tensor.type());
      long end = begin + tensor.elements() * type.bytes();
      Map<String, Object> fields = new LinkedHashMap<>();
      fields.put("dtype", type.name());
      fields.put("shape", tensor.shape());
      fields.put("data_offsets", new long[] {begin, end});
      entries.put(name, fields);
      begin = end;
    }
    byte[] json = escapeSurrogates(new Gson().toJson(entries)).getBytes(UTF_8);
    byte[] padding = " ".repeat(Math.floorMod(-json.length, Long.BYTES)).getBytes(UTF_8);
    int length = json.length + padding.length;
    ByteBuffer header = ByteBuffer.allocate(Long.BYTES + length).order(ByteOrder.LITTLE_ENDIAN);
    return header.putLong(length).put(json).put(padding).flip();
  }

  /** UTF-8 would turn half of a pair into '?', and so one string into another. */
  private static String escapeSurrogates(String json) {
    StringBuilder escaped = new StringBuilder();
    for (int i = 0; i < json.length(); i++) {
      char c = json.charAt(i);
      if (Character.isSurrogate(c)) {
        escaped.append("\\u").append(Integer.toHexString(c));
      } else {
        escaped.append(c);
      }
    }
    return escaped.toString();
  }

  private static void writeData(FileChannel file, Tensor tensor) throws IOException {
    BufferedPieces.forEach(
        tensor,
        ElementType.of(tensor.type()),
        (piece, buffer) -> {
          piece.copyTo(buffer);
          writeFully(file, buffer.rewind());
        });
  }

  private static void writeFully(FileChannel file, ByteBuffer bytes) throws IOException {
    while (bytes.hasRemaining()) {
      file.write(bytes);
    }
  }
}
