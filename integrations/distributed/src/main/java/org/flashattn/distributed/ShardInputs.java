package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import org.flashattn.AttentionInputs;
import org.flashattn.Tensor;

/**
 * The tensors that one rank gives {@link ShardedAttention}. Immutable: each method returns a new
 * object. It has only those of {@link AttentionInputs}'s that can be sharded.
 */
public final class ShardInputs {
  final Tensor q;
  final Tensor k;
  final Tensor v;
  final HeadTerms heads;

  ShardInputs(Tensor q, Tensor k, Tensor v, HeadTerms heads) {
    this.q = requireNonNull(q, "q is null");
    this.k = requireNonNull(k, "k is null");
    this.v = requireNonNull(v, "v is null");
    this.heads = heads;
  }

  /**
   * {@return this rank's tokens, in the order of {@link Sharding#positions}, with any strides}
   *
   * @param q [B, the shard's length, Hq, D], in FP16, BF16 or FP32
   * @param k [B, the shard's length, Hk, D], of q's type
   * @param v as k, with Dv last
   */
  public static ShardInputs of(Tensor q, Tensor k, Tensor v) {
    return new ShardInputs(q, k, v, HeadTerms.NONE);
  }

  /**
   * {@return these inputs with {@linkplain AttentionInputs#sinks sinks}, which count once}
   *
   * @param sinks FP32 [Hq], the same on every rank
   */
  public ShardInputs sinks(Tensor sinks) {
    return new ShardInputs(q, k, v, heads.withSinks(sinks));
  }

  /**
   * {@return these inputs with {@linkplain AttentionInputs#alibi ALiBi}, by distance in the whole}
   *
   * @param slopes FP32 [Hq], the same on every rank
   */
  public ShardInputs alibi(Tensor slopes) {
    return new ShardInputs(q, k, v, heads.withAlibi(slopes));
  }

  AttentionInputs asDense() {
    return heads.addTo(AttentionInputs.of(q, k, v));
  }

  /** The shape of the output. */
  long[] outputShape() {
    return Outputs.shapeFor(q, v.size(-1));
  }
}
