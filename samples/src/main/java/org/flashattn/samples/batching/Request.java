package org.flashattn.samples.batching;

import org.flashattn.KvCache;

/**
 * A request in progress.
 *
 * @param sequence its keys and values so far
 * @param tokens each token of its prompt and its answer, filled in as it arrives
 */
@SuppressWarnings("ArrayRecordComponent") // The array is meant to be written to.
record Request(KvCache.Sequence sequence, int[] tokens) {
  boolean isFinished() {
    return sequence.length() == tokens.length;
  }
}
