package org.flashattn.distributed;

import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** Room for one shard of the keys and the values, or of their gradients, on its way round. */
final class Relay {
  private final Sharding sharding;
  private final List<Tensor> buffers;

  /** Any rank's shard fits. */
  Relay(Wire wire, String role, DataType type, Sharding sharding, ShardInputs like) {
    this.sharding = sharding;
    int tokens = sharding.longestShard();
    buffers =
        List.of(
            wire.buffer(role + " k", type, Span.shapeWith(tokens, like.k)),
            wire.buffer(role + " v", type, Span.shapeWith(tokens, like.v)));
  }

  Tensor k(int owner) {
    return view(0, owner);
  }

  Tensor v(int owner) {
    return view(1, owner);
  }

  /** For sending or receiving the shard of one rank, the owner. */
  List<Message> messages(int peer, int owner) {
    return IntStream.range(0, buffers.size())
        .mapToObj(i -> new Message(peer, view(i, owner)))
        .toList();
  }

  private Tensor view(int index, int owner) {
    Tensor buffer = buffers.get(index);
    return Wire.packed(buffer, 0, Span.shapeWith(sharding.length(owner), buffer));
  }
}
