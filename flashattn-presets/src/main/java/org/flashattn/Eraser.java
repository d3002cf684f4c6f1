package org.flashattn;

import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_HEADS;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_HEAD_SIZE;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiFunction;

/**
 * Zeroes the room that a step reserves, so that tokens whose append is left out never show what
 * another sequence stored there.
 *
 * <p>It appends zeros through the step's own lengths and page table, with the layers in the place
 * of heads. So a few prepared calls serve any number of sequences, pages and layers.
 */
final class Eraser {
  private final DeviceStream stream;
  private final CacheContents contents;
  private final BiFunction<Tensor, Tensor, AppendInputs> step;
  private final Tensor zero;
  // By the tokens that they have room for, which a GPU shares out: powers of two.
  private final Map<Integer, List<PreparedCall>> calls = new HashMap<>();

  /** {@code step} gives the inputs that append new keys to some pages, as the step describes. */
  Eraser(
      DeviceStream stream,
      Allocations allocations,
      CacheContents contents,
      BiFunction<Tensor, Tensor, AppendInputs> step) {
    this.stream = stream;
    this.contents = contents;
    this.step = step;
    zero = allocations.tensor(DataType.FP32, 1).copyFrom(new float[1]);
  }

  /** Queues the erasure of the last tokens of each chain, which the step has just added. */
  void erase(List<Chain> chains, int[] tokens) {
    int total = 0;
    for (int i = 0; i < tokens.length; i++) {
      contents.summaries().erase(chains.get(i), tokens[i], zero);
      total += tokens[i];
    }
    if (total > 0) {
      int room = Math.min(Integer.highestOneBit(2 * total - 1), FLASHATTN_MAX_COUNT);
      calls.computeIfAbsent(room, this::prepare).forEach(PreparedCall::run);
    }
  }

  void close() {
    calls.values().forEach(some -> some.forEach(PreparedCall::close));
  }

  private List<PreparedCall> prepare(int tokens) {
    List<PreparedCall> prepared = new ArrayList<>();
    for (Tensor store : contents.tokenStores().values()) {
      for (Tensor layers : parts(asCache(store), 2, FLASHATTN_MAX_HEADS)) {
        for (Tensor part : parts(layers, 3, FLASHATTN_MAX_HEAD_SIZE)) {
          Tensor zeros = zero.broadcast(tokens, part.size(2), part.size(3));
          prepared.add(Append.plain().prepare(stream, step.apply(zeros, part)));
        }
      }
    }
    return prepared;
  }

  /** A store as [pages, page size, layers, words]. */
  private static Tensor asCache(Tensor store) {
    return PageStore.inWords(store).transpose(0, 1).transpose(1, 2);
  }

  private static List<Tensor> parts(Tensor whole, int axis, int most) {
    List<Tensor> parts = new ArrayList<>();
    for (long first = 0; first < whole.size(axis); first += most) {
      parts.add(whole.slice(axis, first, Math.min(first + most, whole.size(axis))));
    }
    return parts;
  }
}
