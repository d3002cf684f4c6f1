package org.flashattn;

import java.nio.ByteBuffer;
import java.util.function.Function;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;

/**
 * Places zeroed C structs in direct buffers, which live as long as a struct in them is reachable.
 *
 * <p>A peer's own constructor will not do: the caller's PointerScope would free what it allocates,
 * and it checks JavaCPP's memory limits, which is slow and may throw.
 */
final class Structs {
  private static final int BLOCK_BYTES = 2048;

  private ByteBuffer block = ByteBuffer.allocate(0);

  <T extends Pointer> T create(Class<T> type, Function<Pointer, T> cast) {
    int bytes = (Loader.sizeof(type) + Long.BYTES - 1) & -Long.BYTES;
    if (block.remaining() < bytes) {
      block = ByteBuffer.allocateDirect(Math.max(bytes, BLOCK_BYTES));
    }
    T struct = cast.apply(new Pointer(block.slice()));
    block.position(block.position() + bytes);
    return struct;
  }
}
