package org.flashattn;

import java.util.Arrays;
import java.util.function.Consumer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;
import org.flashattn.peer.flashattn_stream;
import org.flashattn.peer.flashattn_tensor;

/** Copies between tensors, wherever they lie. */
final class Copies {
  private static final String TARGET = "the tensor";
  private static final String SOURCE = "source";

  /** One of the C ABI's copies. */
  private interface Copier {
    int copy(
        flashattn_stream stream, flashattn_tensor to, flashattn_tensor from, flashattn_error error);
  }

  private Copies() {}

  static void copy(Tensor to, Tensor from) {
    if (arePeers(to.device(), from.device())) {
      copyBetweenGpus(to, from);
    } else if (!to.device().isCpu() || !from.device().isCpu()) {
      // Only a GPU's stream reaches both kinds of memory.
      run(streamOf(to.device().isCpu() ? from : to), to, from, FlashAttn::flashattn_copy);
    } else {
      onStreamFor(
          pinnedBlock(from) == null ? to : from,
          stream -> run(stream, to, from, FlashAttn::flashattn_copy));
    }
  }

  static void add(Tensor sum, Tensor term) {
    Operands operands = new Operands();
    flashattn_tensor to = operands.output(TARGET, sum);
    flashattn_tensor from = operands.input("term", term);
    call(streamOf(sum), operands, (peer, error) -> FlashAttn.flashattn_add(peer, to, from, error));
  }

  /**
   * Queues to[toRows[i]] = from[fromRows[i]] along the first axis, as if in order of i, in one
   * launch for some hundreds of rows. The stream {@link #reaches} both tensors, which may be one.
   */
  static void copyRows(
      DeviceStream stream, Tensor to, long[] toRows, Tensor from, long[] fromRows) {
    if (Math.max(to.size(0), from.size(0)) > Integer.MAX_VALUE) {
      for (int i = 0; i < toRows.length; i++) {
        Tensor target = to.slice(0, toRows[i], toRows[i] + 1);
        Tensor source = from.slice(0, fromRows[i], fromRows[i] + 1);
        copyRows(stream, target, new long[1], source, new long[1]);
      }
    } else if (toRows.length > 0) {
      run(
          stream,
          to,
          from,
          (peer, target, source, error) ->
              FlashAttn.flashattn_copy_rows(
                  peer, target, narrow(toRows), source, narrow(fromRows), toRows.length, error));
    }
  }

  /** Whether a stream's copies use a tensor in place. */
  static boolean reaches(DeviceStream stream, Tensor tensor) {
    return tensor.device().isSameHardware(stream.device()) || queuedBlock(stream, tensor) != null;
  }

  /**
   * Gives an action the stream for a copy between a tensor and the host's ordinary memory. That is
   * the tensor's own, but a pinned one is not to wait for all of a GPU's queued work.
   */
  static void onStreamFor(Tensor tensor, Consumer<DeviceStream> action) {
    if (pinnedBlock(tensor) == null) {
      action.accept(streamOf(tensor));
    } else {
      try (DeviceStream host = Device.cpu().newStream()) {
        action.accept(host);
      }
    }
  }

  /** Makes a call, and recycles its operands. The core allocates where it has to pack a tensor. */
  static void call(DeviceStream stream, Operands operands, DeviceStream.Function copy) {
    try {
      stream.call(operands, copy);
    } catch (DeviceOutOfMemoryException e) {
      stream.device().trimPool();
      stream.call(operands, copy);
    } finally {
      operands.recycle();
    }
  }

  private static void run(DeviceStream stream, Tensor to, Tensor from, Copier copier) {
    to.requireWritable(TARGET);
    PinnedBlock written = queuedBlock(stream, to);
    PinnedBlock read = queuedBlock(stream, from);
    Operands operands = new Operands();
    flashattn_tensor target =
        operands.input(TARGET, to, written == null ? to.device() : stream.device());
    flashattn_tensor source =
        operands.input(SOURCE, from, read == null ? from.device() : stream.device());
    PinnedBlock queued = written == null ? read : written;
    call(
        stream,
        operands,
        (peer, error) -> {
          if (queued == null) {
            return copier.copy(peer, target, source, error);
          }
          // The host could not tell when a graph's copy runs.
          stream.refuseDuringCapture("copy to or from the CPU");
          int status = copier.copy(peer, target, source, error);
          queued.addCopy(stream, written != null);
          return status;
        });
  }

  /** The driver moves only packed bytes of one type, so each GPU does its side of the rest. */
  private static void copyBetweenGpus(Tensor to, Tensor from) {
    to.requireWritable(TARGET);
    to.storage().requireOpen(TARGET);
    from.storage().requireOpen(SOURCE);
    DeviceStream here = streamOf(to);
    DeviceStream there = streamOf(from);
    // Either stream may be captured, and then nothing must be allocated or queued.
    here.waitFor(there);
    boolean direct = to.layout().isPacked() && to.type() == from.type();
    try (Tensor packed = from.layout().isPacked() ? null : there.tensor(from.type(), from.shape());
        Tensor arrived = direct ? null : here.tensor(from.type(), from.shape())) {
      if (packed != null) {
        copy(packed, from);
        here.waitFor(there);
      }
      run(here, direct ? to : arrived, packed == null ? from : packed, FlashAttn::flashattn_copy);
      there.waitFor(here);
      if (!direct) {
        copy(to, arrived);
      }
    }
  }

  private static boolean arePeers(Device a, Device b) {
    return a.backend().deviceType() == b.backend().deviceType() && a.index() != b.index();
  }

  private static DeviceStream streamOf(Tensor tensor) {
    return tensor.storage().stream();
  }

  /** Null if the tensor is not pinned. */
  private static PinnedBlock pinnedBlock(Tensor tensor) {
    return tensor.storage().block() instanceof PinnedBlock block ? block : null;
  }

  /** Null unless the tensor is pinned, and the stream only queues its copies of it. */
  private static PinnedBlock queuedBlock(DeviceStream stream, Tensor tensor) {
    PinnedBlock block = pinnedBlock(tensor);
    return block != null && block.serves(stream.device()) ? block : null;
  }

  private static int[] narrow(long[] rows) {
    return Arrays.stream(rows).mapToInt(Math::toIntExact).toArray();
  }
}
