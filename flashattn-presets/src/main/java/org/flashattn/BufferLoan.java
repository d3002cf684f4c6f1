package org.flashattn;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.ShortBuffer;

/**
 * Memory of a direct buffer on a JDK before 22. One over a memory segment of those JDKs' incubating
 * or preview APIs shows that it is closed only by refusing to be read.
 */
final class BufferLoan implements Loan {
  private final Buffer buffer;

  private BufferLoan(Buffer buffer) {
    this.buffer = buffer;
  }

  /** The loan that suits this JDK, for a buffer whose position is 0 and whose limit stays. */
  static Loan of(Buffer buffer) {
    return Foreign.IS_AVAILABLE ? SegmentLoan.ofBuffer(buffer) : new BufferLoan(buffer);
  }

  @Override
  public void requireOpen(String name) {
    try {
      readFirst();
    } catch (IllegalStateException e) {
      throw new AlreadyClosedException(
          name + " borrows a buffer that is closed or another thread's: " + e.getMessage());
    }
  }

  @Override
  public boolean isReadOnly() {
    return buffer.isReadOnly();
  }

  private double readFirst() {
    if (!buffer.hasRemaining()) {
      return 0;
    } else if (buffer instanceof FloatBuffer floats) {
      return floats.get(0);
    } else if (buffer instanceof IntBuffer ints) {
      return ints.get(0);
    }
    return buffer instanceof ShortBuffer shorts ? shorts.get(0) : ((ByteBuffer) buffer).get(0);
  }
}
