package org.flashattn.samples.layer;

import java.util.Collections;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * The sizes of a self-attention layer.
 *
 * @param lengths the tokens in each sequence; the batch is ragged if they differ
 * @param queryHeads the number of query heads
 * @param keyHeads the number of key and value heads
 * @param headSize the channels in each head
 * @param mask which keys a query sees
 */
public record LayerShape(
    List<Integer> lengths, int queryHeads, int keyHeads, int headSize, Mask mask) {
  /** Copies the lengths. */
  public LayerShape {
    lengths = List.copyOf(lengths);
  }

  /** Returns the shape of a batch whose sequences have one length. */
  public static LayerShape dense(
      int batch, int length, int queryHeads, int keyHeads, int headSize, Mask mask) {
    return new LayerShape(Collections.nCopies(batch, length), queryHeads, keyHeads, headSize, mask);
  }

  /** Returns the sizes in short, such as {@code b8 s4096 h16/16 d128}. */
  public String sizes() {
    String batch =
        isRagged() ? "ragged " + lengths.size() : "b" + lengths.size() + " s" + lengths.get(0);
    return batch + " h" + queryHeads + "/" + keyHeads + " d" + headSize;
  }

  /** Returns the sizes followed by {@code causal} or {@code full}. */
  public String label() {
    return sizes() + (mask.causal() ? " causal" : " full");
  }

  /** Counts the multiplications and additions of the two matrix products. */
  public double flops() {
    return 4.0 * queryHeads * headSize * lengths.stream().mapToDouble(mask::scores).sum();
  }

  /** Counts the bytes of all keys and values. */
  public long cacheBytes(DataType type) {
    long channels = 2L * offsets()[lengths.size()] * keyHeads * headSize;
    return channels * (type == DataType.UINT4X2 ? 4 : type.bits()) / Byte.SIZE;
  }

  /** Views one head of one sequence as [tokens, head size]. */
  Tensor headOf(Tensor tensor, int sequence, int head) {
    int[] offsets = offsets();
    Tensor tokens =
        isRagged()
            ? tensor.slice(0, offsets[sequence], offsets[sequence + 1])
            : tensor.select(0, sequence);
    return tokens.select(1, head);
  }

  boolean isRagged() {
    return lengths.stream().distinct().count() > 1;
  }

  /** Returns where each sequence starts, and then the number of tokens. */
  int[] offsets() {
    int[] offsets = new int[lengths.size() + 1];
    for (int i = 0; i < lengths.size(); i++) {
      offsets[i + 1] = offsets[i] + lengths.get(i);
    }
    return offsets;
  }

  long[] tensorShape(int heads) {
    return isRagged()
        ? new long[] {offsets()[lengths.size()], heads, headSize}
        : new long[] {lengths.size(), lengths.get(0), heads, headSize};
  }
}
