package org.flashattn;

/**
 * A block of pinned host memory. A GPU's stream queues copies to and from it, and whoever uses it
 * next waits for those: another GPU's stream on the device, and the host itself otherwise.
 */
final class PinnedBlock extends Block {
  // The stream whose copy wrote it last, until the host has seen that.
  private DeviceStream writer;
  private boolean exposed;

  PinnedBlock(MemoryPool pool, long address, long bytes) {
    super(pool, /* home= */ null, address, bytes);
  }

  /** Whether the copies of a stream on the device can reach it. */
  boolean serves(Device device) {
    return pool.device().backend().deviceType() == device.backend().deviceType();
  }

  @Override
  void admit(DeviceStream user, CapturedGraph graph) {
    if (serves(user.device())) {
      orderPendingWorkBefore(user);
    } else {
      awaitOnHost();
    }
  }

  /** Follows a copy that a stream has queued. */
  synchronized void addCopy(DeviceStream stream, boolean writes) {
    addPendingWork(stream);
    writer = writes ? stream : writer;
  }

  @Override
  synchronized void expose() {
    awaitOnHost();
    exposed = true;
  }

  @Override
  synchronized boolean retire() {
    writer = null;
    return !exposed;
  }

  @Override
  synchronized void free() {
    try {
      if (exposed) {
        MemoryPool.of(pool.device()).allocator().drain();
      }
    } finally {
      super.free();
    }
  }

  /** What the host is about to read may come of bad data, so this reports any. */
  private synchronized void awaitOnHost() {
    awaitPendingWork();
    DeviceStream wrote = writer;
    writer = null;
    if (wrote != null) {
      wrote.checkUnlessBusy();
    }
  }
}
