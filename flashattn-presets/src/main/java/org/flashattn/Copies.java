package org.flashattn;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_tensor;

/** Copies between tensors, and through a bounded staging area to and from the Java heap. */
final class Copies {
  private static final int STAGED_ELEMENTS = 1 << 21;

  /** Moves {@code count} elements between the staging area and the caller's, from {@code first}. */
  interface Mover {
    void move(ByteBuffer staged, int first, int count);
  }

  private Copies() {}

  static void copy(Tensor to, Tensor from) {
    Operands operands = new Operands();
    // Only a GPU's stream reaches both kinds of memory.
    Tensor runner = to.device().isCpu() && !from.device().isCpu() ? from : to;
    run(runner, operands, operands.output("the tensor", to), operands.input("source", from));
  }

  /** Fills a tensor with elements of the given type, which {@code source} stages. */
  static void write(Tensor tensor, DataType type, Mover source) {
    if (isPlain(tensor, type)) {
      tensor.requireWritable("the tensor");
      moveInPlace(tensor, source);
      return;
    }
    stage(
        tensor,
        type,
        (piece, area, first) -> {
          source.move(area.buffer(), first, (int) piece.elements());
          Operands operands = new Operands();
          run(
              piece,
              operands,
              operands.output("the tensor", piece),
              area.describe(operands, type, piece));
        });
  }

  /** Stages a tensor's elements in the given type, and hands them to {@code sink}. */
  static void read(Tensor tensor, DataType type, Mover sink) {
    if (isPlain(tensor, type)) {
      moveInPlace(tensor, sink);
      return;
    }
    stage(
        tensor,
        type,
        (piece, area, first) -> {
          Operands operands = new Operands();
          run(
              piece,
              operands,
              area.describe(operands, type, piece),
              operands.input("the tensor", piece));
          sink.move(area.buffer(), first, (int) piece.elements());
        });
  }

  /** Whether a tensor's own memory is what staging would give, with no GPU to wait for. */
  private static boolean isPlain(Tensor tensor, DataType type) {
    return tensor.storage().stream().device().isCpu()
        && tensor.type() == type
        && tensor.elements() > 0
        && tensor.layout().isPacked()
        && tensor.address() % type.bytes(1) == 0;
  }

  private static void moveInPlace(Tensor tensor, Mover mover) {
    long address = tensor.address();
    Operands operands = new Operands();
    operands.use("the tensor", tensor.storage());
    DeviceStream.Function move =
        (peer, error) -> {
          for (long first = 0; first < tensor.elements(); first += STAGED_ELEMENTS) {
            int count = (int) Math.min(STAGED_ELEMENTS, tensor.elements() - first);
            long bytes = tensor.type().bytes(count);
            Pointer part = Native.pointer(address + tensor.type().bytes(first));
            mover.move(new Area(part.capacity(bytes).limit(bytes)).buffer(), (int) first, count);
          }
          return FlashAttn.FLASHATTN_OK;
        };
    tensor.storage().stream().call(operands, move);
  }

  private static void run(
      Tensor runner, Operands operands, flashattn_tensor to, flashattn_tensor from) {
    DeviceStream stream = runner.storage().stream();
    stream.call(operands, (peer, error) -> FlashAttn.flashattn_copy(peer, to, from, error));
  }

  private interface Step {
    void take(Tensor piece, Area area, int first);
  }

  private record Area(Pointer memory) {
    ByteBuffer buffer() {
      return memory.asByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
    }

    flashattn_tensor describe(Operands operands, DataType type, Tensor piece) {
      Region region = new Region(Device.cpu(), memory.address(), memory.limit(), false, Loan.NONE);
      return operands.describe(region, type, Layout.packed(piece.shape()));
    }
  }

  private static void stage(Tensor tensor, DataType type, Step step) {
    tensor.requireOpen();
    List<Tensor> pieces = new ArrayList<>();
    split(tensor, pieces);
    Pointer memory = Native.malloc(type.bytes(Math.max(pieces.get(0).elements(), 1)));
    try {
      int first = 0;
      for (Tensor piece : pieces) {
        step.take(piece, new Area(memory), first);
        first += (int) piece.elements();
      }
    } finally {
      Pointer.free(memory);
    }
  }

  /** Cuts a tensor into views that fit the staging area, in row-major order, the largest first. */
  private static void split(Tensor tensor, List<Tensor> pieces) {
    if (tensor.elements() <= STAGED_ELEMENTS) {
      pieces.add(tensor);
      return;
    }
    long rows = tensor.size(0);
    long rowsEach = STAGED_ELEMENTS / (tensor.elements() / rows);
    for (long row = 0; row < rows; row += Math.max(rowsEach, 1)) {
      if (rowsEach == 0) {
        split(tensor.select(0, row), pieces);
      } else {
        pieces.add(tensor.slice(0, row, Math.min(row + rowsEach, rows)));
      }
    }
  }
}
