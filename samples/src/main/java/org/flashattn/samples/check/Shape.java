package org.flashattn.samples.check;

import java.util.Collections;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.testkit.Mla656;
import org.flashattn.testkit.Window;

/**
 * The sizes of an attention layer.
 *
 * @param lengths the keys in each sequence; the batch is ragged if they differ
 * @param queryHeads the number of query heads
 * @param keyHeads the number of key and value heads
 * @param headSize the channels in each head
 * @param window which keys a query sees
 */
public record Shape(
    List<Integer> lengths, int queryHeads, int keyHeads, int headSize, Window window) {
  /** Copies the lengths. */
  public Shape {
    lengths = List.copyOf(lengths);
  }

  /** Returns the shape of a batch whose sequences have one length. */
  public static Shape dense(
      int batch, int length, int queryHeads, int keyHeads, int headSize, Window window) {
    return new Shape(Collections.nCopies(batch, length), queryHeads, keyHeads, headSize, window);
  }

  /** Counts the bytes in which a cache stores so many channels. */
  public static int rowBytes(DataType type, int channels) {
    return switch (type) {
      case UINT4X2 -> channels / 2;
      case MLA656 -> Mla656.BYTES;
      default -> channels * type.bits() / Byte.SIZE;
    };
  }

  /** Returns the same heads and window over sequences of other lengths. */
  public Shape withLengths(List<Integer> others) {
    return new Shape(others, queryHeads, keyHeads, headSize, window);
  }

  /** Returns the number of sequences. */
  public int batch() {
    return lengths.size();
  }

  /** Returns the length of the longest sequence. */
  public int length() {
    return Collections.max(lengths);
  }

  /** Returns whether the sequences differ in length, and so share one axis of tokens. */
  public boolean isRagged() {
    return lengths.stream().distinct().count() > 1;
  }

  /** Returns whether a query sees no later keys. */
  public boolean isCausal() {
    return window.right() == 0;
  }

  /** Counts the multiplications and additions of a prompt's two matrix products. */
  public double flops() {
    return 4.0 * queryHeads * headSize * lengths.stream().mapToDouble(this::scores).sum();
  }

  /** By convention, a causal triangle is half of the square. */
  private double scores(double length) {
    double keys = window.left() + 1.0;
    return keys < length
        ? length * keys - keys * (keys - 1) / 2
        : length * length / (isCausal() ? 2 : 1);
  }

  /** Counts the bytes of all keys. */
  public long keyBytes(DataType type) {
    return (long) start(batch()) * keyHeads * rowBytes(type, headSize);
  }

  /** Counts the tokens before a sequence. */
  public int start(int sequence) {
    return lengths.stream().limit(sequence).reduce(0, Integer::sum);
  }

  long[] tensorShape(int heads) {
    return isRagged()
        ? new long[] {start(batch()), heads, headSize}
        : new long[] {batch(), length(), heads, headSize};
  }

  /** Views one head of one sequence as [tokens, head size]. */
  Tensor headOf(Tensor tensor, int sequence, int head) {
    Tensor tokens =
        isRagged()
            ? tensor.slice(0, start(sequence), start(sequence + 1))
            : tensor.select(0, sequence);
    return tokens.select(1, head);
  }

  int keyHeadOf(int queryHead) {
    return queryHead / (queryHeads / keyHeads);
  }
}
