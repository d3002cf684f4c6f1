package org.flashattn;

import java.util.stream.IntStream;

/** The drafts of one step that a sequence keeps, and the moves that put them side by side. */
final class DraftPath {
  private final int before;
  private final int[] path;
  // How many of the first ones are in their places already.
  private final int settled;

  /** The path counts from the first of the drafts, which follow {@code before} tokens. */
  DraftPath(int before, int drafts, int[] path) {
    int inPlace = 0;
    for (int i = 0; i < path.length; i++) {
      if (path[i] < (i == 0 ? 0 : path[i - 1] + 1) || path[i] >= drafts) {
        throw new IllegalArgumentException(
            "path[%s] is %s; expected ascending numbers from 0 to below the sequence's %s new tokens"
                .formatted(i, path[i], drafts));
      }
      inPlace += path[i] == i ? 1 : 0;
    }
    this.before = before;
    this.path = path;
    settled = inPlace;
  }

  /** The sequence's length afterwards. */
  int end() {
    return before + path.length;
  }

  /** Tokens only move towards the front, so in this order none is overwritten before it moves. */
  void move(DeviceStream stream, CacheContents contents, Chain chain) {
    long[] from = IntStream.of(path).skip(settled).mapToLong(i -> chain.slot(before + i)).toArray();
    contents.copyTokens(stream, from, chain.slots(before + settled, end()));
  }

  /** Whether a token moves within a block that is whole afterwards. */
  boolean changesBlockOf(SummaryStore summaries) {
    return summaries.isKept()
        && (before + settled) / summaries.blockSize() < end() / summaries.blockSize();
  }
}
