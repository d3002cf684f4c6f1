package org.flashattn;

import java.lang.ref.Cleaner;
import java.nio.ByteBuffer;
import java.util.function.Function;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;

/**
 * Places zeroed C structs in blocks of memory, which live as long as a struct in them is reachable.
 *
 * <p>A peer's own constructor will not do: the caller's PointerScope would free what it allocates,
 * and JavaCPP's memory limits force collections and may throw. So does the JVM's limit on {@code
 * ByteBuffer.allocateDirect}, which containers set low.
 */
final class Structs {
  private static final int BLOCK_BYTES = 2048;
  private static final Cleaner CLEANER = Cleaner.create();

  private ByteBuffer block;

  <T extends Pointer> T create(Class<T> type, Function<Pointer, T> cast) {
    int bytes = (Loader.sizeof(type) + Long.BYTES - 1) & -Long.BYTES;
    if (block == null || block.remaining() < bytes) {
      block = newBlock(Math.max(bytes, BLOCK_BYTES));
    }
    // The struct refers to the slice, and the slice to the block.
    T struct = cast.apply(new Pointer(block.slice()));
    block.position(block.position() + bytes);
    return struct;
  }

  private static ByteBuffer newBlock(int bytes) {
    Pointer memory = Native.calloc(bytes);
    ByteBuffer block = memory.asByteBuffer();
    CLEANER.register(block, () -> Pointer.free(memory));
    return block;
  }
}
