package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import java.util.function.UnaryOperator;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.Quantization;
import org.flashattn.Tensor;

/**
 * The tensors that one rank gives {@link Group#decode}: the queries, and its part of each
 * sequence's keys and values. Immutable: each method returns a new object. The ranks' caches may
 * differ in their lengths, layouts and types.
 */
public final class CacheShard {
  /** The keys or the values. The quantization may be null. */
  private record Stored(Tensor tensor, Quantization quantization) {
    Stored with(Quantization given) {
      return new Stored(tensor, requireNonNull(given, "quantization is null"));
    }

    Stored map(UnaryOperator<Tensor> view) {
      if (quantization == null) {
        return new Stored(view.apply(tensor), null);
      }
      UnaryOperator<Tensor> unlessShared = scale -> scale.size(0) == 1 ? scale : view.apply(scale);
      Tensor scale = unlessShared.apply(quantization.scale());
      return new Stored(
          view.apply(tensor),
          quantization
              .zero()
              .map(zero -> Quantization.of(scale, unlessShared.apply(zero)))
              .orElseGet(() -> Quantization.of(scale)));
    }
  }

  final Tensor q;
  final HeadTerms heads;
  private final Stored k;
  private final Stored v;
  // Null until they are set.
  private final Tensor lengths;
  private final Tensor table;

  private CacheShard(Tensor q, Stored k, Stored v, Tensor lengths, Tensor table, HeadTerms heads) {
    this.q = q;
    this.k = k;
    this.v = v;
    this.lengths = lengths;
    this.table = table;
    this.heads = heads;
  }

  /**
   * {@return queries with this rank's keys and values}
   *
   * @param q [B, Sq, Hq, D] in FP16, BF16 or FP32, the same on every rank
   * @param k [B, this rank's Sk, Hk, D], or [pages, page size, Hk, D] with {@link #pageTable}. Of
   *     q's type, a quantised one, or a 16-bit one under an FP32 q
   * @param v as k, with Dv last
   */
  public static CacheShard of(Tensor q, Tensor k, Tensor v) {
    return new CacheShard(
        requireNonNull(q, "q is null"),
        new Stored(requireNonNull(k, "k is null"), null),
        new Stored(requireNonNull(v, "v is null"), null),
        null,
        null,
        HeadTerms.NONE);
  }

  /**
   * {@return this shard with {@linkplain AttentionInputs#keyLengths padded or paged keys}}
   *
   * @param kLen INT32 [B]: how many of each sequence's keys this rank has, possibly none
   */
  public CacheShard keyLengths(Tensor kLen) {
    return new CacheShard(q, k, v, requireNonNull(kLen, "kLen is null"), table, heads);
  }

  /**
   * {@return this shard with {@linkplain AttentionInputs#pageTable keys and values in pages}}
   *
   * @param pageTable INT32 [B, M]: each sequence's pages on this rank
   */
  public CacheShard pageTable(Tensor pageTable) {
    return new CacheShard(q, k, v, lengths, requireNonNull(pageTable, "pageTable is null"), heads);
  }

  /**
   * {@return this shard with the scales of a quantised k}
   *
   * @param quantization what this rank's stored keys stand for
   */
  public CacheShard keyQuantization(Quantization quantization) {
    return new CacheShard(q, k.with(quantization), v, lengths, table, heads);
  }

  /**
   * {@return this shard with the scales of a quantised v}
   *
   * @param quantization what this rank's stored values stand for
   */
  public CacheShard valueQuantization(Quantization quantization) {
    return new CacheShard(q, k, v.with(quantization), lengths, table, heads);
  }

  /**
   * {@return this shard with {@linkplain AttentionInputs#sinks sinks}, which count once}
   *
   * @param sinks FP32 [Hq], the same on every rank
   */
  public CacheShard sinks(Tensor sinks) {
    return new CacheShard(q, k, v, lengths, table, heads.withSinks(sinks));
  }

  /**
   * {@return this shard with {@linkplain AttentionInputs#alibi ALiBi}, by distance in the whole}
   *
   * @param slopes FP32 [Hq], the same on every rank
   */
  public CacheShard alibi(Tensor slopes) {
    return new CacheShard(q, k, v, lengths, table, heads.withAlibi(slopes));
  }

  long keyHeads() {
    return k.tensor().size(2);
  }

  long valueSize() {
    Tensor values = v.tensor();
    return values.size(-1) * (values.type() == DataType.UINT4X2 ? 2 : 1);
  }

  /** How many keys of each sequence are here. This waits for the stream. */
  int[] readLengths() {
    if (lengths != null) {
      return lengths.toIntArray();
    }
    int[] same = new int[(int) q.size(0)];
    Arrays.fill(same, (int) k.tensor().size(1));
    return same;
  }

  /** Some of the sequences. */
  CacheShard sequences(UnaryOperator<Tensor> slice) {
    UnaryOperator<Tensor> ofCache = table == null ? slice : UnaryOperator.identity();
    return new CacheShard(
        slice.apply(q),
        k.map(ofCache),
        v.map(ofCache),
        lengths == null ? null : slice.apply(lengths),
        table == null ? null : slice.apply(table),
        heads);
  }

  AttentionInputs asInputs(boolean countsSinks) {
    AttentionInputs inputs = AttentionInputs.of(q, k.tensor(), v.tensor());
    inputs = lengths == null ? inputs : inputs.keyLengths(lengths);
    inputs = table == null ? inputs : inputs.pageTable(table);
    inputs = k.quantization() == null ? inputs : inputs.keyQuantization(k.quantization());
    inputs = v.quantization() == null ? inputs : inputs.valueQuantization(v.quantization());
    return heads.countingSinks(countsSinks).addTo(inputs);
  }
}
