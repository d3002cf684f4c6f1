package org.flashattn;

import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_stream;

/**
 * The driver's calls for one kind of memory. They go through a stream of its own, which nobody
 * closes or captures, so any thread may make them whatever locks it holds.
 */
final class Allocator {
  private final Device device;
  private final boolean pinned;
  private flashattn_stream peer;

  Allocator(Device device, boolean pinned) {
    this.device = device;
    this.pinned = pinned;
  }

  synchronized long allocate(long bytes) {
    Pointer memory = new Pointer();
    Native.call(
        error ->
            pinned
                ? FlashAttn.flashattn_allocate_pinned(peer(), bytes, memory, error)
                : FlashAttn.flashattn_allocate(peer(), bytes, memory, error));
    return memory.address();
  }

  /** For a GPU's memory, this first waits for all of that GPU's queued work. */
  synchronized void free(long address) {
    Pointer memory = Native.pointer(address);
    Native.call(
        error ->
            pinned
                ? FlashAttn.flashattn_free_pinned(peer(), memory, error)
                : FlashAttn.flashattn_free(peer(), memory, error));
  }

  /** Waits for all of a GPU's work. Freeing is the one way to that spares captures under way. */
  void drain() {
    free(allocate(1));
  }

  synchronized boolean graphExists(long number) {
    int[] exists = {0};
    Native.call(error -> FlashAttn.flashattn_graph_exists(peer(), number, exists, error));
    return exists[0] != 0;
  }

  private flashattn_stream peer() {
    if (peer == null) {
      peer = device.newPeer();
    }
    return peer;
  }
}
