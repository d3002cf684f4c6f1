package org.flashattn;

import static org.flashattn.CacheSettings.requireWithin;

import java.util.List;
import java.util.stream.IntStream;

/** A cache's pools, one for each window. What is done to a sequence is done in all or in none. */
record PagePools(List<PagePool> all) {
  PagePool get(int pool) {
    return all.get(pool);
  }

  int size() {
    return all.size();
  }

  int availablePages() {
    return all.stream().mapToInt(PagePool::availablePages).min().orElseThrow();
  }

  long room(SequenceState sequence) {
    return indices().mapToLong(i -> get(i).room(sequence.chains.get(i))).min().orElseThrow();
  }

  /** A sequence of some length, on pages that have yet to be filled. */
  SequenceState open(int length, String scope, int appended) {
    all.forEach(pool -> pool.requireRoomToOpen(length));
    return new SequenceState(all.stream().map(pool -> pool.open(length)).toList(), scope, appended);
  }

  SequenceState fork(SequenceState parent) {
    List<Chain> chains = indices().mapToObj(i -> get(i).fork(parent.chains.get(i))).toList();
    return new SequenceState(chains, parent.scope, parent.appended);
  }

  void requireRoom(List<SequenceState> sequences, int[] tokens) {
    indices().forEach(i -> get(i).requireRoom(SequenceState.chainsIn(i, sequences), tokens));
  }

  boolean hasPagesBehind(SequenceState sequence) {
    for (int i = 0; i < size(); i++) {
      if (get(i).hasPagesBehind(sequence.chains.get(i))) {
        return true;
      }
    }
    return false;
  }

  void requireTruncation(SequenceState sequence, int length) {
    requireWithin("length", length, 0, sequence.length());
    int least = indices().map(i -> get(i).leastLength(sequence.chains.get(i))).max().orElseThrow();
    if (length > 0 && length < least) {
      throw new IllegalArgumentException(
          "length is %s; expected 0 or at least %s, as a layer with a window has given back the keys that a shorter sequence needs"
              .formatted(length, least));
    }
  }

  void truncate(SequenceState sequence, int length) {
    indices().forEach(i -> get(i).truncate(sequence.chains.get(i), length));
    sequence.appended = Math.min(sequence.appended, length);
  }

  IntStream indices() {
    return IntStream.range(0, size());
  }
}
