package org.flashattn.distributed;

import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** Room for one shard of the keys and the values, or of their gradients, on its way round. */
final class Relay {
  private final Sharding sharding;
  private final Tensor keys;
  private final Tensor values;

  /** Any rank's shard fits. */
  Relay(Wire wire, String role, DataType type, Sharding sharding, ShardInputs like) {
    this.sharding = sharding;
    int tokens = sharding.longestShard();
    keys = wire.buffer(role + " k", type, Span.shapeWith(tokens, like.k));
    values = wire.buffer(role + " v", type, Span.shapeWith(tokens, like.v));
  }

  Tensor k(int owner) {
    return view(keys, owner);
  }

  Tensor v(int owner) {
    return view(values, owner);
  }

  /** For sending or receiving the shard of one rank, the owner. */
  List<Message> messages(int peer, int owner) {
    return List.of(new Message(peer, k(owner)), new Message(peer, v(owner)));
  }

  private Tensor view(Tensor buffer, int owner) {
    return Wire.packed(buffer, 0, Span.shapeWith(sharding.length(owner), buffer));
  }
}
