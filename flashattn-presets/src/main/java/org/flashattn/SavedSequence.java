package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.io.IOException;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * A copy of one sequence in host memory, in the types that its cache stores. {@link KvCache#save}
 * makes one, and {@link KvCache#restore} puts it in any cache with the same layers, on any device
 * and with any page size, any number of times. It outlives its cache and that one's stream.
 *
 * <p>Its memory is outside the Java heap, and only {@link #close} frees it. Files need the optional
 * dependency {@code com.google.code.gson:gson}.
 */
public final class SavedSequence implements AutoCloseable {
  /**
   * All but the tensors.
   *
   * @param layers each as {@link CacheLayers#describe} gives it
   */
  record Facts(int length, int appended, String scope, List<String> layers) {}

  /** Gives a new sequence its tensors. */
  interface Filler<E extends Exception> {
    void fill(DeviceStream host, Map<String, Tensor> tensors) throws E;
  }

  private final Facts facts;
  private final DeviceStream host = Device.cpu().newStream();
  private final Map<String, Tensor> tensors = new LinkedHashMap<>();

  private SavedSequence(Facts facts) {
    this.facts = facts;
  }

  static <E extends Exception> SavedSequence create(Facts facts, Filler<E> filler) throws E {
    SavedSequence saved = new SavedSequence(facts);
    boolean filled = false;
    try {
      filler.fill(saved.host, saved.tensors);
      filled = true;
      return saved;
    } finally {
      if (!filled) {
        saved.close();
      }
    }
  }

  /**
   * Reads a file that {@link #write} has made.
   *
   * @param file the file
   * @return its sequence, in host memory
   * @throws IOException with the cause, if the file is cut off, is not a saved sequence or is of a
   *     later version
   * @throws IllegalStateException if Gson is missing
   */
  public static SavedSequence read(Path file) throws IOException {
    return SequenceFile.read(requireNonNull(file, "file is null"));
  }

  /**
   * Writes a safetensors file, which appears whole or not at all.
   *
   * @param file the file; one that is there is replaced, and gains no POSIX permission
   * @throws IOException if it cannot be written
   * @throws IllegalStateException if Gson is missing
   */
  public void write(Path file) throws IOException {
    SequenceFile.write(requireNonNull(file, "file is null"), facts, tensors());
  }

  /** {@return the number of tokens} */
  public int length() {
    return facts.length();
  }

  /** {@return the bytes of host memory that it holds; 0 once it is closed} */
  public long bytes() {
    return host.allocatedBytes();
  }

  /** Frees the memory. Closing twice does nothing. */
  @Override
  public void close() {
    host.close();
  }

  Facts facts() {
    return facts;
  }

  Map<String, Tensor> tensors() {
    tensors.values().forEach(tensor -> tensor.storage().requireOpen("the saved sequence"));
    return tensors;
  }
}
