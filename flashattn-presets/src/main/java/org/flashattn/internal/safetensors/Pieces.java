package org.flashattn.internal.safetensors;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.flashattn.Tensor;

/** Cuts a tensor of any size and strides into small views, in row-major order. */
final class Pieces {
  static final int MAX_ELEMENTS = 1 << 20;

  interface Visitor {
    /** Takes a view, and a little-endian buffer with exactly the room for its elements. */
    void visit(Tensor piece, ByteBuffer buffer) throws IOException;
  }

  private final int elementBytes;
  private final ByteBuffer buffer;
  private final Visitor visitor;

  private Pieces(long elements, int elementBytes, Visitor visitor) {
    this.elementBytes = elementBytes;
    this.buffer = ByteBuffer.allocate((int) Math.min(elements, MAX_ELEMENTS) * elementBytes);
    this.buffer.order(ByteOrder.LITTLE_ENDIAN);
    this.visitor = visitor;
  }

  static void forEach(Tensor tensor, ElementType stored, Visitor visitor) throws IOException {
    if (tensor.elements() > 0) {
      new Pieces(tensor.elements(), stored.bytes(), visitor).cut(tensor);
    }
  }

  private void cut(Tensor view) throws IOException {
    if (view.elements() <= MAX_ELEMENTS) {
      visitor.visit(view, buffer.clear().limit((int) view.elements() * elementBytes));
      return;
    }
    long rows = view.size(0);
    long step = Math.max(1, MAX_ELEMENTS / (view.elements() / rows));
    for (long row = 0; row < rows; row += step) {
      cut(step == 1 ? view.select(0, row) : view.slice(0, row, Math.min(rows, row + step)));
    }
  }
}
