package org.flashattn;

import java.util.List;
import java.util.Map;
import java.util.Optional;

/** The device memory of a cache's keys, or of its values, for all layers. */
final class PageStore {
  // [layers, pages, page size, heads, elements]; a layer's pages lie together, for the TLB's sake.
  private final Tensor pages;
  private final Map<Integer, Quantization> fixed;
  // With dynamic scales only: as the pages with 1 last, and an unsigned type's zero point.
  private final Tensor scales;
  private final Tensor zero;

  /** The shape ends in the number of channels; {@code fixed} is by layer. */
  PageStore(
      Allocations allocations,
      DataType type,
      long[] shape,
      Map<Integer, Quantization> fixed,
      boolean dynamicScales) {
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

  /** The pages and any dynamic scales, each [layers, pages, page size, heads, elements]. */
  List<Tensor> tensors() {
    return hasDynamicScales() ? List.of(pages, scales) : List.of(pages);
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
