package org.flashattn;

import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;

/** The device memory of a cache's keys, or of its values, for the layers of one shape. */
final class PageStore {
  // [layers, pages, page size, heads, elements]; a layer's pages lie together, for the TLB's sake.
  private final Tensor pages;
  private final Map<Integer, Quantization> fixed;
  // With dynamic scales only: as the pages with 1 last, and an unsigned type's zero point.
  private final Tensor scales;
  private final Tensor zero;

  /** The shape ends in the number of channels; {@code fixed} is by index on the first axis. */
  PageStore(
      Allocations allocations, LayerShape layer, long[] shape, Map<Integer, Quantization> fixed) {
    DataType type = layer.type();
    boolean dynamicScales = layer.dynamicScales();
    this.fixed = Map.copyOf(fixed);
    pages = allocations.tensor(type, withLast(shape, type.elementsFor(shape[shape.length - 1])));
    scales = dynamicScales ? allocations.tensor(DataType.FP32, withLast(shape, 1)) : null;
    float[] middle = {1 << (type.channelBits() - 1)};
    zero =
        dynamicScales && type.isUnsigned()
            ? allocations.tensor(DataType.FP32, 1, 1, 1, 1).copyFrom(middle)
            : null;
  }

  Tensor pages(int layer) {
    return pages.select(0, layer);
  }

  boolean hasDynamicScales() {
    return scales != null;
  }

  Optional<Quantization> quantization(int layer) {
    if (!hasDynamicScales()) {
      return Optional.ofNullable(fixed.get(layer));
    }
    Tensor scale = scales.select(0, layer);
    return Optional.of(zero == null ? Quantization.of(scale) : Quantization.of(scale, zero));
  }

  /**
   * The pages and any dynamic scales, each [layers, pages, page size, heads, elements]. Their names
   * start with {@code side}, and are those of a saved sequence.
   */
  Map<String, Tensor> tensors(String side) {
    Map<String, Tensor> named = new LinkedHashMap<>();
    named.put(side, pages);
    if (hasDynamicScales()) {
      named.put(side + "_scale", scales);
    }
    return named;
  }

  /** A layer's fixed scale and zero point, if it has them, named likewise. */
  Map<String, Tensor> fixedFactors(String side, int layer) {
    Map<String, Tensor> named = new LinkedHashMap<>();
    Quantization quantization = fixed.get(layer);
    if (quantization != null) {
      named.put(side + "_scale", quantization.scale());
      quantization.zero().ifPresent(point -> named.put(side + "_zero", point));
    }
    return named;
  }

  /**
   * Views a tensor that is all of its memory, such as one of the {@link #tensors}, with its last
   * two axes as one: a token's bytes in a layer, in the widest words that they fill.
   */
  static Tensor inWords(Tensor all) {
    long bytes = all.type().bytes(all.size(-2) * all.size(-1));
    DataType word = bytes % 4 == 0 ? DataType.FP32 : bytes % 2 == 0 ? DataType.BF16 : DataType.E4M3;
    long[] shape = Arrays.copyOf(all.shape(), all.rank() - 1);
    return all.reinterpret(word, withLast(shape, bytes / word.bytes(1)));
  }

  /** Views such a tensor, whose first axis is the layers, as [tokens, layers, words]. */
  static Tensor byToken(Tensor all) {
    Tensor words = inWords(all);
    return words.reshape(words.size(0), -1, words.size(-1)).transpose(0, 1);
  }

  /** Queues a copy of one page of a tensor that is [layers, pages, ...]. */
  static void copy(Tensor all, PagePool.Copy copy) {
    all.select(1, copy.to()).copyFrom(all.select(1, copy.from()));
  }

  private static long[] withLast(long[] shape, long size) {
    long[] sizes = shape.clone();
    sizes[sizes.length - 1] = size;
    return sizes;
  }
}
