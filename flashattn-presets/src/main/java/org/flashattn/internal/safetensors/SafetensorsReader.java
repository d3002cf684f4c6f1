package org.flashattn.internal.safetensors;

import java.io.Closeable;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.LongBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Collections;
import java.util.Map;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** An open safetensors file, for one thread at a time. Tensors are read when they are asked for. */
public final class SafetensorsReader implements Closeable {
  private final FileChannel file;
  private final Header header;

  private SafetensorsReader(FileChannel file, Header header) {
    this.file = file;
    this.header = header;
  }

  /**
   * Opens a file and checks its header.
   *
   * @throws MalformedFileException if the file is cut off, or its header does not describe it
   */
  public static SafetensorsReader open(Path path) throws IOException {
    BasicFileAttributes kind = Files.readAttributes(path, BasicFileAttributes.class);
    if (!kind.isRegularFile()) {
      throw new MalformedFileException(
          "is a " + (kind.isDirectory() ? "directory" : "pipe or device") + "; expected a file");
    }
    FileChannel file = FileChannel.open(path);
    try {
      return new SafetensorsReader(file, Header.read(file));
    } catch (IOException | RuntimeException e) {
      file.close();
      throw e;
    }
  }

  /** Returns the file's metadata, which may be empty. */
  public Map<String, String> metadata() {
    return Collections.unmodifiableMap(header.metadata());
  }

  /** Returns the tensors by name, in the header's order. */
  public Map<String, StoredTensor> tensors() {
    return Collections.unmodifiableMap(header.tensors());
  }

  /**
   * Describes one tensor.
   *
   * @throws IllegalArgumentException if the file has none of that name
   */
  public StoredTensor tensor(String name) {
    StoredTensor tensor = header.tensors().get(name);
    if (tensor == null) {
      int shown = 8;
      throw new IllegalArgumentException(
          "tensor '%s' is missing; the file has %s%s"
              .formatted(
                  name,
                  tensors().keySet().stream().limit(shown).toList(),
                  tensors().size() > shown ? " and more" : ""));
    }
    return tensor;
  }

  /**
   * Reads a tensor onto a stream's device. I64, PyTorch's default for integers, becomes int32.
   *
   * @throws IllegalArgumentException if the library has no such type, or a value does not fit
   */
  public Tensor load(String name, DeviceStream stream) throws IOException {
    StoredTensor stored = tensor(name);
    ElementType type = stored.type() == ElementType.I64 ? ElementType.I32 : stored.type();
    if (type.dataType().isEmpty()) {
      throw new IllegalArgumentException("tensor '" + name + "' has the unsupported type " + type);
    }
    return read(stored, type.dataType().get(), stream);
  }

  /**
   * Reads a U8 tensor as a type that the format lacks, such as pairs of 4-bit integers.
   *
   * @throws IllegalArgumentException if it has another type
   */
  public Tensor loadBytesAs(DataType type, String name, DeviceStream stream) throws IOException {
    StoredTensor stored = tensor(name);
    if (stored.type() != ElementType.U8) {
      throw new IllegalArgumentException(
          "tensor '" + name + "' has type " + stored.type() + "; expected U8");
    }
    return read(stored, type, stream);
  }

  private Tensor read(StoredTensor stored, DataType type, DeviceStream stream) throws IOException {
    String name = stored.name();
    Tensor tensor = allocate(stored, type, stream);
    try {
      file.position(header.dataStart() + stored.begin());
      BufferedPieces.forEach(
          tensor,
          stored.type(),
          (piece, buffer) -> {
            readFully(buffer, name);
            if (stored.type() == ElementType.I64) {
              piece.copyFrom(narrow(buffer.asLongBuffer(), name));
            } else {
              piece.copyFrom(buffer);
            }
          });
      return tensor;
    } catch (IOException | RuntimeException e) {
      tensor.close();
      throw e;
    }
  }

  private static Tensor allocate(StoredTensor stored, DataType type, DeviceStream stream) {
    try {
      return stream.tensor(type, stored.shape().stream().mapToLong(Long::longValue).toArray());
    } catch (IllegalArgumentException e) {
      throw new IllegalArgumentException("tensor '" + stored.name() + "': " + e.getMessage(), e);
    }
  }

  private void readFully(ByteBuffer buffer, String name) throws IOException {
    while (buffer.hasRemaining()) {
      if (file.read(buffer) < 0) {
        throw new MalformedFileException("the file was cut off while '" + name + "' was read");
      }
    }
    buffer.flip();
  }

  private static int[] narrow(LongBuffer wide, String name) {
    int[] values = new int[wide.remaining()];
    for (int i = 0; i < values.length; i++) {
      long value = wide.get(i);
      values[i] = (int) value;
      if (values[i] != value) {
        throw new IllegalArgumentException(
            "tensor '" + name + "' holds " + value + "; expected values that fit in int32");
      }
    }
    return values;
  }

  @Override
  public void close() throws IOException {
    file.close();
  }
}
