package org.flashattn;

import java.util.Objects;
import org.flashattn.peer.FlashAttn;

/**
 * The online softmax that attention is built on, for scores that come from elsewhere.
 *
 * <p>An object holds the options, and is immutable: each option's method returns a new one.
 *
 * <pre>{@code
 * try (SoftmaxResult result = Softmax.full().scale(1 / temperature).apply(stream, logits)) {
 *   float[] probabilities = result.probabilities().toFloatArray();
 * }
 * }</pre>
 *
 * <p>The softmax runs over the last axis of scale * scores, which are {@link DataType#FP32}, {@link
 * DataType#FP16} or {@link DataType#BF16} with any strides. Sums are in fp32, and a call gives the
 * same bits each time. A row that sees nothing, or only negative infinity, has probabilities of 0
 * and a log-sum-exp of negative infinity.
 *
 * <p>Each operation can allocate its outputs, write into the caller's, or be prepared for a hot
 * loop or for graph capture. Options are checked with the tensors, before anything runs.
 */
public final class Softmax {
  private final boolean causal;
  // These are null until they are set.
  private final Double scale;
  private final Long diagonal;

  private Softmax(boolean causal, Double scale, Long diagonal) {
    this.causal = causal;
    this.scale = scale;
    this.diagonal = diagonal;
  }

  /** {@return a softmax in which each row sees every column} */
  public static Softmax full() {
    return new Softmax(/* causal= */ false, null, null);
  }

  /**
   * {@return a softmax in which row i of the last axis but one sees the columns up to i + diagonal}
   * What the hidden scores hold does not matter.
   */
  public static Softmax causal() {
    return new Softmax(/* causal= */ true, null, null);
  }

  /**
   * {@return this softmax with another factor on the scores than 1}
   *
   * @param scale any finite number up to 1.7e38 in size, 0 and negative ones included
   */
  public Softmax scale(double scale) {
    return new Softmax(causal, scale, diagonal);
  }

  /**
   * {@return this softmax with another {@linkplain #causal causal} edge} The default, the columns
   * less the rows, aligns the last row with the last column.
   *
   * @param diagonal the last column that the first row sees; at most 2^40 in size
   */
  public Softmax diagonal(long diagonal) {
    return new Softmax(causal, scale, diagonal);
  }

  /**
   * {@return the same as {@link #diagonal(long)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param diagonal as there
   */
  public Softmax diagonal(int diagonal) {
    return diagonal((long) diagonal);
  }

  /**
   * Allocates the probabilities and the log-sum-exp, and queues the softmax.
   *
   * @param stream a stream on the tensors' device
   * @param scores [..., columns]
   * @return packed tensors, freed when the result or the stream is closed
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public SoftmaxResult apply(DeviceStream stream, Tensor scores) {
    return SoftmaxCall.softmax(stream, this, scores).allocating();
  }

  /**
   * Queues a softmax into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param scores [..., columns]
   * @param into where to write; its probabilities may be the very view that the scores are
   */
  public void apply(DeviceStream stream, Tensor scores, SoftmaxResult into) {
    SoftmaxCall.softmax(stream, this, scores).into(into).run();
  }

  /**
   * Validates a softmax and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param scores [..., columns]
   * @param into where to write; its probabilities may be the very view that the scores are
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepare(DeviceStream stream, Tensor scores, SoftmaxResult into) {
    return SoftmaxCall.softmax(stream, this, scores).into(into).prepare();
  }

  /**
   * Allocates a result for longer rows, and queues the extension of a softmax by further columns.
   * The {@linkplain #diagonal diagonal} counts the old columns too, but hides none of them.
   *
   * @param stream a stream on the tensors' device
   * @param old the result over the first columns, with its log-sum-exp
   * @param scores [..., new columns], of the old probabilities' type
   * @return packed tensors, freed when the result or the stream is closed
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public SoftmaxResult extend(DeviceStream stream, SoftmaxResult old, Tensor scores) {
    return SoftmaxCall.extend(stream, this, old, scores).allocating();
  }

  /**
   * Queues an extension into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param old the result over the first columns, with its log-sum-exp
   * @param scores [..., new columns], of the old probabilities' type
   * @param into where to write. To work in place, the old probabilities may be the view of its
   *     first columns, the scores that of the rest, and the log-sum-exp the same
   */
  public void extend(DeviceStream stream, SoftmaxResult old, Tensor scores, SoftmaxResult into) {
    SoftmaxCall.extend(stream, this, old, scores).into(into).run();
  }

  /**
   * Validates an extension and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param old the result over the first columns, with its log-sum-exp
   * @param scores [..., new columns], of the old probabilities' type
   * @param into where to write. To work in place, the old probabilities may be the view of its
   *     first columns, the scores that of the rest, and the log-sum-exp the same
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepareExtend(
      DeviceStream stream, SoftmaxResult old, Tensor scores, SoftmaxResult into) {
    return SoftmaxCall.extend(stream, this, old, scores).into(into).prepare();
  }

  /**
   * Allocates the outputs, and queues the product of the softmax with values: attention from given
   * scores. The probabilities are never stored.
   *
   * @param stream a stream on the tensors' device
   * @param scores [B, Hq, Sq, Sk]
   * @param v [B, Sk, Hk, Dv], where Hk divides Hq; of any of the three types
   * @return packed [B, Sq, Hq, Dv] and [B, Sq, Hq], freed when the result or the stream is closed
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public AttentionResult matmul(DeviceStream stream, Tensor scores, Tensor v) {
    return SoftmaxCall.matmul(stream, this, scores, v).allocating();
  }

  /**
   * Queues a product with values into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param scores [B, Hq, Sq, Sk]
   * @param v [B, Sk, Hk, Dv], where Hk divides Hq; of any of the three types
   * @param into an output of v's type and optionally the log-sum-exp, overlapping nothing
   */
  public void matmul(DeviceStream stream, Tensor scores, Tensor v, AttentionResult into) {
    SoftmaxCall.matmul(stream, this, scores, v).into(into).run();
  }

  /**
   * Validates a product with values and makes room for it in the stream's workspace, without
   * running it.
   *
   * @param stream a stream on the tensors' device
   * @param scores [B, Hq, Sq, Sk]
   * @param v [B, Sk, Hk, Dv], where Hk divides Hq; of any of the three types
   * @param into an output of v's type and optionally the log-sum-exp, overlapping nothing
   * @return the call, usable until it or the stream is closed
   */
  public PreparedCall prepareMatmul(
      DeviceStream stream, Tensor scores, Tensor v, AttentionResult into) {
    return SoftmaxCall.matmul(stream, this, scores, v).into(into).prepare();
  }

  /**
   * Allocates the outputs, and queues the merging of results over disjoint keys into the result
   * over all of them. A part whose log-sum-exp is negative infinity is left out, whatever its
   * output holds. Parts where it is positive infinity share all the weight equally.
   *
   * @param stream a stream on the tensors' device
   * @param parts N results stacked on a first axis: outputs [N, ..., Dv] and log-sum-exps [N, ...]
   * @return packed [..., Dv] and [...], freed when the result or the stream is closed
   * @throws DeviceOutOfMemoryException if there is no room for the outputs
   */
  public static AttentionResult merge(DeviceStream stream, AttentionResult parts) {
    return SoftmaxCall.merge(stream, parts).allocating();
  }

  /**
   * Queues a merge into the caller's tensors.
   *
   * @param stream a stream on the tensors' device
   * @param parts N results stacked on a first axis: outputs [N, ..., Dv] and log-sum-exps [N, ...]
   * @param into an output and optionally the log-sum-exp; each may be the very view of one part
   */
  public static void merge(DeviceStream stream, AttentionResult parts, AttentionResult into) {
    SoftmaxCall.merge(stream, parts).into(into).run();
  }

  /**
   * Validates a merge and makes room for it in the stream's workspace, without running it.
   *
   * @param stream a stream on the tensors' device
   * @param parts N results stacked on a first axis: outputs [N, ..., Dv] and log-sum-exps [N, ...]
   * @param into an output and optionally the log-sum-exp; each may be the very view of one part
   * @return the call, usable until it or the stream is closed
   */
  public static PreparedCall prepareMerge(
      DeviceStream stream, AttentionResult parts, AttentionResult into) {
    return SoftmaxCall.merge(stream, parts).into(into).prepare();
  }

  /** Objects are equal if they have the same options set to the same values. */
  @Override
  public boolean equals(Object other) {
    return other instanceof Softmax that
        && causal == that.causal
        && Objects.equals(scale, that.scale)
        && Objects.equals(diagonal, that.diagonal);
  }

  @Override
  public int hashCode() {
    return Objects.hash(causal, scale, diagonal);
  }

  /** {@return the options, such as "causal, scale=0.125"} */
  @Override
  public String toString() {
    return (causal ? "causal" : "full")
        + (scale == null ? "" : ", scale=" + scale)
        + (diagonal == null ? "" : ", diagonal=" + diagonal);
  }

  long optionBits() {
    return (causal ? FlashAttn.FLASHATTN_CAUSAL : 0)
        | (scale == null ? 0 : FlashAttn.FLASHATTN_SCALE)
        | (diagonal == null ? 0 : FlashAttn.FLASHATTN_DIAGONAL);
  }

  double scaleOrZero() {
    return Objects.requireNonNullElse(scale, 0.0);
  }

  long diagonalOrZero() {
    return Objects.requireNonNullElse(diagonal, 0L);
  }
}
