package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.io.IOException;
import java.io.InterruptedIOException;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HexFormat;
import java.util.regex.Pattern;
import org.bytedeco.cuda.global.nccl;
import org.bytedeco.cuda.nccl.ncclUniqueId;

/**
 * NCCL's id of one group, which tells its ranks where to meet. One process creates it and lives
 * until all have connected. The launcher passes it round, as text or in a file.
 */
public final class NcclId {
  private static final int BYTES = nccl.NCCL_UNIQUE_ID_BYTES;
  private static final Pattern TEXT = Pattern.compile("\\p{XDigit}{" + 2 * BYTES + "}");
  private static final long POLL_MILLIS = 20;

  private final byte[] bytes;

  private NcclId(byte[] bytes) {
    this.bytes = bytes;
  }

  /**
   * {@return a new id, for one group} NCCL starts to listen for the ranks.
   *
   * @throws IllegalStateException if NCCL cannot be loaded, or fails
   */
  public static NcclId create() {
    Nccl.load();
    try (ncclUniqueId unique = new ncclUniqueId()) {
      Nccl.check(nccl.ncclGetUniqueId(unique), "creating an id");
      byte[] bytes = new byte[BYTES];
      unique.internal().get(bytes);
      return new NcclId(bytes);
    }
  }

  /**
   * {@return the id that some text stands for}
   *
   * @param text NCCL's 128 bytes in hexadecimal, as {@link #toString} gives them
   */
  public static NcclId parse(String text) {
    String digits = requireNonNull(text, "text is null").strip();
    Checks.require(
        TEXT.matcher(digits).matches(),
        "the id is text of %s characters; expected %s hexadecimal digits",
        digits.length(),
        2 * BYTES);
    return new NcclId(HexFormat.of().parseHex(digits));
  }

  /**
   * {@return the id that rank 0 creates and writes to a file, and that the others wait for}
   *
   * @param file a path that all ranks see, and that is new for each group
   * @param rank this rank's number
   * @param timeout how long to wait for the file
   * @throws IOException if rank 0 finds the file there already, or it cannot be written or read
   * @throws RankFailureException if the file does not appear in time
   */
  public static NcclId throughFile(Path file, int rank, Duration timeout) throws IOException {
    requireNonNull(file, "file is null");
    Deadline deadline = new Deadline(Checks.timeout(timeout));
    if (Checks.rank(rank, Integer.MAX_VALUE) == 0) {
      return create().writeTo(file);
    }
    while (!Files.exists(file)) {
      if (deadline.hasPassed()) {
        throw new RankFailureException(deadline.missedBy("rank 0") + ": there is no " + file);
      }
      try {
        Thread.sleep(POLL_MILLIS);
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
        throw new InterruptedIOException("interrupted while waiting for " + file);
      }
    }
    return parse(Files.readString(file));
  }

  /** {@return the id as 256 hexadecimal digits} */
  @Override
  public String toString() {
    return HexFormat.of().formatHex(bytes);
  }

  /** The file appears whole, and only its owner may read it. */
  NcclId writeTo(Path file) throws IOException {
    Path draft = Files.createTempFile(file.toAbsolutePath().getParent(), "nccl", ".tmp");
    try {
      Files.move(Files.writeString(draft, toString()), file);
    } catch (FileAlreadyExistsException e) {
      throw new IOException(file + " exists; expected a new path for each group's id", e);
    } finally {
      Files.deleteIfExists(draft);
    }
    return this;
  }

  ncclUniqueId toNative() {
    ncclUniqueId unique = new ncclUniqueId();
    unique.internal().put(bytes);
    return unique;
  }
}
