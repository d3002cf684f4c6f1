package org.flashattn.internal.safetensors;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.flashattn.Tensor;
import org.flashattn.internal.Pieces;

/** Passes a tensor's {@link Pieces} through one small buffer. */
final class BufferedPieces {
  static final int MAX_ELEMENTS = 1 << 20;

  interface Visitor {
    /** Takes a view, and a little-endian buffer with exactly the room for its elements. */
    void visit(Tensor piece, ByteBuffer buffer) throws IOException;
  }

  private BufferedPieces() {}

  static void forEach(Tensor tensor, ElementType stored, Visitor visitor) throws IOException {
    if (tensor.elements() == 0) {
      return;
    }
    int room = (int) Math.min(tensor.elements(), MAX_ELEMENTS) * stored.bytes();
    ByteBuffer buffer = ByteBuffer.allocate(room).order(ByteOrder.LITTLE_ENDIAN);
    for (Tensor piece : Pieces.of(tensor, MAX_ELEMENTS)) {
      visitor.visit(piece, buffer.clear().limit((int) piece.elements() * stored.bytes()));
    }
  }
}
