package org.flashattn;

import java.util.Arrays;
import java.util.stream.IntStream;

/**
 * The sequences of queries or of keys.
 *
 * @param spare tokens of no sequence: after the longest if padded, at both ends if ragged
 * @param pageSize 0 unless paged
 */
@SuppressWarnings("ArrayRecordComponent") // never compared or changed
record Side(Form form, int[] lengths, int spare, int pageSize) {
  /** How the sequences share a tensor. */
  enum Form {
    DENSE,
    PADDED,
    RAGGED,
    PAGED
  }

  static Side dense(int batch, int tokens) {
    return new Side(Form.DENSE, IntStream.range(0, batch).map(b -> tokens).toArray(), 0, 0);
  }

  static Side padded(int spare, int... lengths) {
    return new Side(Form.PADDED, lengths, spare, 0);
  }

  static Side ragged(int... lengths) {
    return new Side(Form.RAGGED, lengths, 0, 0);
  }

  static Side paged(int pageSize, int... lengths) {
    return new Side(Form.PAGED, lengths, 0, pageSize);
  }

  Side withSpare(int tokens) {
    return new Side(form, lengths, tokens, pageSize);
  }

  boolean isRagged() {
    return form == Form.RAGGED;
  }

  boolean isPadded() {
    return form == Form.PADDED;
  }

  /** The tensor's shape, with a batch of 1 if it is ragged. {@link Paging} has it for pages. */
  long[] shape(int heads, int channels) {
    return new long[] {isRagged() ? 1 : lengths.length, tokens(), heads, channels};
  }

  /** Where each sequence starts among all of the tensor's tokens, and where the last ends. */
  int[] starts() {
    int tokens = tokens();
    int[] starts = new int[lengths.length + 1];
    starts[0] = isRagged() ? spare : 0;
    for (int b = 0; b < lengths.length; b++) {
      starts[b + 1] = starts[b] + (isRagged() ? lengths[b] : tokens);
    }
    return starts;
  }

  /** The extent of the tensor's token axis, unless it is paged. */
  int tokens() {
    return isRagged()
        ? Arrays.stream(lengths).sum() + 2 * spare
        : Arrays.stream(lengths).max().orElse(0) + spare;
  }

  @Override
  public String toString() {
    if (form == Form.DENSE) {
      return lengths.length + " x " + tokens();
    }
    String sizes = lengths.length > 16 ? lengths.length + " sequences" : Arrays.toString(lengths);
    return form
        + " "
        + sizes
        + (spare > 0 ? " + " + spare : "")
        + (pageSize > 0 ? " by " + pageSize : "");
  }
}
