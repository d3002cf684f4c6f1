package org.flashattn.distributed;

import java.time.Duration;
import java.util.List;
import org.flashattn.DeviceStream;
import org.flashattn.distributed.Mailboxes.Parcel;

/** A thread's end of {@link ThreadRanks}. It copies what it receives when it awaits a transfer. */
record ThreadTransport(Mailboxes mailboxes, int rank, DeviceStream stream, Duration timeout)
    implements Transport {
  @Override
  public int size() {
    return mailboxes.size();
  }

  @Override
  public Transfer start(List<Message> sends, List<Message> receives) {
    mailboxes.requireUsable(rank);
    Checks.messages(this, sends, receives);
    stream.synchronize();
    List<Parcel> sent =
        sends.stream().map(send -> mailboxes.post(rank, send.peer(), send.tensor())).toList();
    List<Message> expected = List.copyOf(receives);
    return () -> {
      Deadline deadline = new Deadline(timeout);
      expected.forEach(message -> receive(message, deadline));
      sent.forEach(parcel -> mailboxes.awaitDelivery(parcel, deadline));
    };
  }

  private void receive(Message message, Deadline deadline) {
    Parcel parcel = mailboxes.take(message.peer(), rank, deadline);
    try {
      message.tensor().copyFrom(parcel.tensor);
    } catch (IllegalArgumentException | IllegalStateException e) {
      // A sender that has failed may have closed its tensor.
      throw mailboxes.fail(
          "rank %s cannot receive from rank %s: %s".formatted(rank, message.peer(), e));
    }
    stream.synchronize();
    mailboxes.markDelivered(parcel);
  }

  @Override
  public void abort(String reason) {
    mailboxes.fail(reason);
  }

  @Override
  public void close() {
    mailboxes.leave(rank);
  }
}
