package org.flashattn;

import java.util.ArrayList;
import java.util.List;

/**
 * A block of a GPU's memory. Its home stream may reuse it at once, since that stream's work runs in
 * order. Everyone else is a hazard twice: they may start on a tensor while the home stream still
 * works on the block's earlier one, and go on after their own tensor is closed.
 */
final class GpuBlock extends Block {
  // The other streams, and the graphs, that have used the present tensor.
  private final List<DeviceStream> guests = new ArrayList<>();
  private final List<CapturedGraph> graphs = new ArrayList<>();
  // The home stream's clock when the earlier tensor was closed; 0 if there was none.
  private long retiredAt;
  private boolean exposed;

  GpuBlock(MemoryPool pool, DeviceStream home, long address, long bytes) {
    super(pool, home, address, bytes);
  }

  @Override
  void admit(DeviceStream user, CapturedGraph graph) {
    if (graph != null) {
      addGraph(graph);
    }
    if (!user.equals(home) && !user.device().isCpu()) {
      addGuest(user, graph != null);
    }
  }

  private synchronized void addGraph(CapturedGraph graph) {
    if (!graphs.contains(graph)) {
      graphs.removeIf(earlier -> !earlier.exists());
      graphs.add(graph);
    }
  }

  private synchronized void addGuest(DeviceStream guest, boolean captured) {
    if (!guests.contains(guest)) {
      awaitEarlierTensor(captured ? null : guest);
      guests.removeIf(DeviceStream::isClosed);
      guests.add(guest);
    }
  }

  @Override
  synchronized void expose() {
    awaitEarlierTensor(/* waiter= */ null);
    exposed = true;
  }

  private void awaitEarlierTensor(DeviceStream waiter) {
    if (!home.hasFinished(retiredAt)) {
      awaitQueuedWork(home, waiter);
      retiredAt = waiter == null ? 0 : retiredAt;
    }
  }

  /** Without a stream as the waiter, this thread waits. */
  private static void awaitQueuedWork(DeviceStream stream, DeviceStream waiter) {
    Event recorded;
    try {
      recorded = stream.record();
    } catch (IllegalStateException e) {
      // The stream is being captured, or the GPU has failed, which this reports.
      stream.pool().allocator().drain();
      return;
    }
    try (Event event = recorded) {
      if (waiter == null) {
        event.synchronize();
      } else {
        event.orderBefore(waiter);
      }
    }
  }

  @Override
  synchronized boolean retire() {
    if (exposed || !graphs.isEmpty()) {
      return false;
    }
    try {
      guests.forEach(this::addPendingWork);
    } catch (IllegalStateException e) {
      // A guest is being captured, or the GPU has failed, which freeing will report.
      return false;
    }
    guests.clear();
    retiredAt = home.tick();
    return true;
  }

  @Override
  synchronized boolean isHeld() {
    return graphs.stream().anyMatch(CapturedGraph::exists);
  }

  @Override
  synchronized void free() {
    // Freeing waits for this GPU alone.
    for (DeviceStream guest : guests) {
      if (!guest.device().isSameHardware(home.device())) {
        awaitQueuedWork(guest, /* waiter= */ null);
      }
    }
    super.free();
  }
}
