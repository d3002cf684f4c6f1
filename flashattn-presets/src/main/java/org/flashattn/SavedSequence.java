package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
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

  /**
   * The tensors.
   *
   * @param host owns them
   * @param tensors by their names in a file
   * @param stacks those that lie one after another, as one with a further first axis
   */
  record Contents(
      DeviceStream host, Map<String, Tensor> tensors, Map<List<String>, Tensor> stacks) {
    void putStack(List<String> names, Tensor stack) {
      stacks.put(names, stack);
      for (int index = 0; index < names.size(); index++) {
        tensors.put(names.get(index), stack.select(0, index));
      }
    }
  }

  /** Gives a new sequence its tensors. */
  interface Filler<E extends Exception> {
    void fill(Contents contents) throws E;
  }

  private final Facts facts;
  private final Object origin;
  private final DeviceStream host = Device.cpu().newStream();
  private final Contents contents = new Contents(host, new LinkedHashMap<>(), new HashMap<>());

  private SavedSequence(Facts facts, Object origin) {
    this.facts = facts;
    this.origin = origin;
  }

  /** The origin stands for the cache that saves it, and is null for a file. */
  static <E extends Exception> SavedSequence create(Facts facts, Object origin, Filler<E> filler)
      throws E {
    SavedSequence saved = new SavedSequence(facts, origin);
    boolean filled = false;
    try {
      filler.fill(saved.contents);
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
   * Writes a safetensors file, which appears whole or not at all. It first waits for the copies
   * that {@link KvCache#save} has queued.
   *
   * @param file the file; one that is there is replaced, and gains no POSIX permission
   * @throws IOException if it cannot be written
   * @throws BadDataException if the cache's stream has found any that is not yet reported
   * @throws IllegalStateException if Gson is missing
   */
  public void write(Path file) throws IOException {
    SequenceFile.write(requireNonNull(file, "file is null"), facts, contents().tensors());
  }

  /** {@return the number of tokens} */
  public int length() {
    return facts.length();
  }

  /** {@return the bytes of host memory that it holds; 0 once it is closed} */
  public long bytes() {
    return host.allocatedBytes();
  }

  /** Frees the memory, which is safe while copies are queued. Closing twice does nothing. */
  @Override
  public void close() {
    host.close();
  }

  Facts facts() {
    return facts;
  }

  boolean isFrom(Object cache) {
    return cache.equals(origin);
  }

  Contents contents() {
    contents.tensors().values().forEach(it -> it.storage().requireOpen("the saved sequence"));
    return contents;
  }
}
