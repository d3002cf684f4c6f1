package org.flashattn.distributed;

import java.util.List;
import org.flashattn.DeviceStream;

/**
 * One rank's way to move tensors to and from the others: all that a {@link Group} needs of a
 * network. {@link NcclTransport} and {@link ThreadRanks} provide it.
 *
 * <p>One thread uses it at a time, and awaits each transfer before it starts the next. No method
 * waits without a limit. After a failure, each {@link #start} throws.
 */
public interface Transport extends AutoCloseable {
  /** Messages that are on their way. */
  interface Transfer {
    /**
     * Waits until the received tensors are filled, and the sent ones may be overwritten.
     *
     * @throws RankFailureException if a rank has failed, or the time limit has passed
     */
    void await();
  }

  /** {@return this rank's number, from 0} */
  int rank();

  /** {@return the number of ranks} */
  int size();

  /** {@return the stream that this rank computes on} */
  DeviceStream stream();

  /**
   * Starts a transfer, after the work that the stream has queued so far and beside its later work.
   * The n-th message that one rank sends to another is the n-th that the other receives from it,
   * and has the same type and shape. A rank may send to itself.
   *
   * @param sends what to read, and for whom
   * @param receives what to write, and from whom
   * @return the transfer, to be awaited
   * @throws RankFailureException if a rank has failed, or the time limit has passed
   */
  Transfer start(List<Message> sends, List<Message> receives);

  /**
   * Gives up for good, with any transfer that is under way. The other ranks fail when they wait for
   * this one, at the latest after their time limit.
   *
   * @param reason what went wrong, for later exceptions
   */
  void abort(String reason);

  /** Leaves the other ranks. The stream stays open, and closing twice does nothing. */
  @Override
  void close();
}
