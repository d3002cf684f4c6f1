package org.flashattn.distributed;

import java.util.List;

/**
 * The calls that {@link NcclTransport} makes of NCCL, all from one thread. They start their work
 * and return, and throw {@link IllegalStateException} for an error.
 */
interface Communicator {
  /** Starts to join the other ranks. */
  void open();

  /** Starts to queue a transfer, after the work that the computing stream has so far. */
  void enqueue(List<Message> sends, List<Message> receives);

  /** Starts to flush what other ranks have yet to receive. */
  void flush();

  /** Whether what was last started is finished, as far as the host is concerned. */
  boolean isReady();

  /** Whether the queued transfer has run. */
  boolean isIdle();

  /** Frees everything, after a flush. */
  void destroy();

  /** Ends any transfer and frees everything, in whatever state. */
  void abort();
}
