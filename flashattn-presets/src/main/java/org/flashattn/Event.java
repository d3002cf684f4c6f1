package org.flashattn;

import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_event;

/** The end of the work that a stream had queued at some time. For one thread at a time. */
final class Event implements AutoCloseable {
  // Null, to JavaCPP, if the stream was closed and so had finished.
  private final flashattn_event peer;

  Event(flashattn_event peer) {
    this.peer = peer;
  }

  boolean isDone() {
    int[] done = {1};
    if (!peer.isNull()) {
      Native.call(error -> FlashAttn.flashattn_event_query(peer, done, error));
    }
    return done[0] != 0;
  }

  /** Makes this thread wait for the work. */
  void synchronize() {
    if (!peer.isNull()) {
      Native.call(error -> FlashAttn.flashattn_event_synchronize(peer, error));
    }
  }

  /** Makes a stream's later work wait for it. */
  void orderBefore(DeviceStream stream) {
    if (!peer.isNull()) {
      stream.call((waiter, error) -> FlashAttn.flashattn_stream_await(waiter, peer, error));
    }
  }

  @Override
  public void close() {
    Native.call(error -> FlashAttn.flashattn_event_destroy(peer, error));
  }
}
