package org.flashattn;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.internal.Pieces;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_tensor;

/** Copies between a tensor and the Java heap, through a bounded staging area where need be. */
final class HeapCopies {
  private static final String NAME = "the tensor";
  private static final int STAGED_ELEMENTS = 1 << 21;

  /** Moves {@code count} elements between the staging area and the caller's, from {@code first}. */
  interface Mover {
    void move(ByteBuffer staged, int first, int count);
  }

  private HeapCopies() {}

  /** Fills a tensor with elements of the given type, which {@code source} stages. */
  static void write(Tensor tensor, DataType type, Mover source) {
    tensor.requireWritable(NAME);
    move(tensor, type, source, /* writes= */ true);
  }

  /** Stages a tensor's elements in the given type, and hands them to {@code sink}. */
  static void read(Tensor tensor, DataType type, Mover sink) {
    move(tensor, type, sink, /* writes= */ false);
  }

  private static void move(Tensor tensor, DataType type, Mover mover, boolean writes) {
    tensor.requireOpen();
    Copies.onStreamFor(
        tensor,
        stream -> {
          if (isPlain(stream, tensor, type)) {
            moveInPlace(stream, tensor, mover);
          } else {
            stage(stream, tensor, type, mover, writes);
          }
        });
  }

  /** Whether a tensor's own memory is what staging would give, with no GPU to wait for. */
  private static boolean isPlain(DeviceStream stream, Tensor tensor, DataType type) {
    return stream.device().isCpu()
        && tensor.type() == type
        && tensor.elements() > 0
        && tensor.layout().isPacked()
        && tensor.start() % type.bytes(1) == 0;
  }

  private static void moveInPlace(DeviceStream stream, Tensor tensor, Mover mover) {
    Operands operands = new Operands();
    operands.use(NAME, tensor.storage());
    DeviceStream.Function move =
        (peer, error) -> {
          for (long first = 0; first < tensor.elements(); first += STAGED_ELEMENTS) {
            int count = (int) Math.min(STAGED_ELEMENTS, tensor.elements() - first);
            long bytes = tensor.type().bytes(count);
            Pointer part = Native.pointer(tensor.start() + tensor.type().bytes(first));
            mover.move(buffer(part.capacity(bytes).limit(bytes)), (int) first, count);
          }
          return FlashAttn.FLASHATTN_OK;
        };
    Copies.call(stream, operands, move);
  }

  private static void stage(
      DeviceStream stream, Tensor tensor, DataType type, Mover mover, boolean writes) {
    List<Tensor> pieces = Pieces.of(tensor, STAGED_ELEMENTS);
    Pointer memory = Native.malloc(type.bytes(Math.max(pieces.get(0).elements(), 1)));
    try {
      Region area = new Region(Device.cpu(), memory.address(), memory.limit(), Loan.NONE);
      int first = 0;
      for (Tensor piece : pieces) {
        int count = (int) piece.elements();
        Operands operands = new Operands();
        flashattn_tensor own = operands.input(NAME, piece);
        flashattn_tensor staged = operands.describe(area, type, Layout.packed(piece.shape()));
        if (writes) {
          mover.move(buffer(memory), first, count);
          copy(stream, operands, own, staged);
        } else {
          copy(stream, operands, staged, own);
          mover.move(buffer(memory), first, count);
        }
        first += count;
      }
    } finally {
      Pointer.free(memory);
    }
  }

  private static void copy(
      DeviceStream stream, Operands operands, flashattn_tensor to, flashattn_tensor from) {
    Copies.call(stream, operands, (peer, error) -> FlashAttn.flashattn_copy(peer, to, from, error));
  }

  private static ByteBuffer buffer(Pointer memory) {
    return memory.asByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
  }
}
