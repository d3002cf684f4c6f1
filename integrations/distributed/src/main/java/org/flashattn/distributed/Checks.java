package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** The checks of arguments that several classes share. */
final class Checks {
  private static final Duration LONGEST_TIMEOUT = Duration.ofDays(365);
  private static final Set<DataType> FLOATING = Set.of(DataType.FP16, DataType.BF16, DataType.FP32);

  private Checks() {}

  /** Throws {@link IllegalArgumentException} unless a condition holds. */
  @SuppressWarnings("AnnotateFormatMethod") // The annotation is not among the dependencies.
  static void require(boolean holds, String format, Object... arguments) {
    if (!holds) {
      throw new IllegalArgumentException(format.formatted(arguments));
    }
  }

  static int size(int ranks) {
    require(ranks >= 1, "the number of ranks is %s; expected at least 1", ranks);
    return ranks;
  }

  static int rank(int rank, int size) {
    require(rank >= 0 && rank < size, "rank is %s; expected 0 to %s", rank, size - 1);
    return rank;
  }

  static Duration timeout(Duration timeout) {
    require(
        requireNonNull(timeout, "timeout is null").compareTo(Duration.ZERO) > 0
            && timeout.compareTo(LONGEST_TIMEOUT) <= 0,
        "timeout is %s; expected a positive one of at most a year",
        timeout);
    return timeout;
  }

  static void floatingRows(String name, Tensor tensor) {
    require(
        tensor.rank() == 4 && FLOATING.contains(tensor.type()),
        "%s is %s; expected FP16, BF16 or FP32 [B, tokens, heads, head size]",
        name,
        tensor);
  }

  static void messages(Transport transport, List<Message> sends, List<Message> receives) {
    Stream.concat(sends.stream(), receives.stream())
        .forEach(
            message -> {
              rank(message.peer(), transport.size());
              require(
                  message.tensor().device().equals(transport.stream().device()),
                  "tensor is %s; expected one on %s",
                  message.tensor(),
                  transport.stream().device());
            });
  }
}
