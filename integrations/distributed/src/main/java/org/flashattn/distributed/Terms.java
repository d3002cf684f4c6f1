package org.flashattn.distributed;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.StringJoiner;
import org.flashattn.Tensor;

/** All that the ranks of one call have to agree on, as lines of text, or one rank's refusal. */
final class Terms {
  // Every rank sends this many, whatever its call, so that the messages always match.
  private static final int BYTES = 1024;
  private static final String REFUSAL = "refused the call: ";

  private final StringJoiner lines = new StringJoiner("\n");

  Terms add(String name, Object value) {
    lines.add(name + " = " + value);
    return this;
  }

  Terms presence(String name, Tensor tensor) {
    return add(name, tensor == null ? "absent" : "present");
  }

  /** Adds a tensor that is [B, tokens, ...], but for its number of tokens. */
  Terms shard(String name, Tensor tensor) {
    String[] sizes = Arrays.stream(tensor.shape()).mapToObj(Long::toString).toArray(String[]::new);
    sizes[Span.TOKEN_AXIS] = "tokens";
    return add(name, tensor.type() + Arrays.toString(sizes));
  }

  /** Throws {@link IllegalArgumentException} on every rank unless all have these terms. */
  void agree(Wire wire) {
    List<String> all = exchange(wire, lines.toString());
    for (int rank = 0; rank < all.size(); rank++) {
      Checks.require(!all.get(rank).startsWith(REFUSAL), "rank %s %s", rank, all.get(rank));
    }
    List<String> first = all.get(0).lines().toList();
    for (int rank = 1; rank < all.size(); rank++) {
      // The first line names the call, which decides how many follow.
      List<String> other = all.get(rank).lines().toList();
      for (int i = 0; i < first.size(); i++) {
        Checks.require(
            first.get(i).equals(other.get(i)),
            "the ranks disagree: rank 0 has (%s), and rank %s has (%s)",
            first.get(i),
            rank,
            other.get(i));
      }
    }
  }

  /** Takes the place of {@link #agree} on a rank whose own arguments are bad. */
  static void refuse(Wire wire, RuntimeException reason) {
    exchange(wire, REFUSAL + reason.getMessage());
  }

  /** Only a refusal can be long enough to be cut. */
  private static List<String> exchange(Wire wire, String text) {
    return wire.allGather(ByteBuffer.wrap(Arrays.copyOf(text.getBytes(UTF_8), BYTES))).stream()
        .map(bytes -> UTF_8.decode(bytes).toString().trim())
        .toList();
  }
}
