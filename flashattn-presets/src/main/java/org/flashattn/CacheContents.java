package org.flashattn;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.Slots.Slot;

/**
 * What a cache's pages hold, for the layers of one shape. Its methods count only those.
 *
 * @param values null in a latent cache
 */
record CacheContents(PageStore keys, PageStore values, int valueSize, SummaryStore summaries) {
  static CacheContents allocate(
      Allocations memory, CacheSettings settings, LayerShape shape, List<Integer> layers) {
    int pages = settings.pagesOf(shape.windowLeft());
    long[] keys = {layers.size(), pages, settings.pageSize, shape.heads(), shape.headSize()};
    long[] values = {layers.size(), pages, settings.pageSize, shape.heads(), shape.valueSize()};
    int block = shape.hasWindow() ? 0 : settings.summaryBlock;
    return new CacheContents(
        new PageStore(memory, shape, keys, byIndex(settings.keyQuantizations, layers)),
        shape.latent()
            ? null
            : new PageStore(memory, shape, values, byIndex(settings.valueQuantizations, layers)),
        shape.valueSize(),
        block == 0
            ? SummaryStore.NONE
            : new SummaryStore(
                memory.tensor(DataType.FP32, Summaries.shape(keys, block)),
                settings.pageSize,
                block,
                byIndex(settings.summaryWeights, layers)));
  }

  private static <T> Map<Integer, T> byIndex(Map<Integer, T> byLayer, List<Integer> layers) {
    Map<Integer, T> byIndex = new HashMap<>();
    for (int index = 0; index < layers.size(); index++) {
      if (byLayer.containsKey(layers.get(index))) {
        byIndex.put(index, byLayer.get(layers.get(index)));
      }
    }
    return byIndex;
  }

  boolean isLatent() {
    return values == null;
  }

  /** A latent cache has no new values. */
  AppendInputs appendInputs(int layer, Tensor newKeys, Tensor newValues, Tensor lengths) {
    AppendInputs inputs;
    if (isLatent()) {
      inputs = AppendInputs.latent(newKeys, keys.pages(layer), lengths);
    } else {
      inputs = AppendInputs.of(newKeys, newValues, keys.pages(layer), values.pages(layer), lengths);
      inputs = values.quantization(layer).map(inputs::valueQuantization).orElse(inputs);
    }
    inputs = keys.quantization(layer).map(inputs::keyQuantization).orElse(inputs);
    return keys.hasDynamicScales() ? inputs.dynamicScales() : inputs;
  }

  AttentionInputs attentionInputs(int layer, Tensor q) {
    AttentionInputs inputs;
    if (isLatent()) {
      inputs = AttentionInputs.latent(q, keys.pages(layer), valueSize);
    } else {
      inputs = AttentionInputs.of(q, keys.pages(layer), values.pages(layer));
      inputs = values.quantization(layer).map(inputs::valueQuantization).orElse(inputs);
    }
    inputs = keys.quantization(layer).map(inputs::keyQuantization).orElse(inputs);
    return inputs.with(summaries.of(layer));
  }

  /** Every tensor with an entry for each token, as {@link PageStore#tensors} gives them. */
  Map<String, Tensor> tokenStores() {
    Map<String, Tensor> stores = keys.tensors("k");
    if (!isLatent()) {
      stores.putAll(values.tensors("v"));
    }
    return stores;
  }

  Map<String, Tensor> fixedFactors(int layer) {
    Map<String, Tensor> factors = keys.fixedFactors("k", layer);
    if (!isLatent()) {
      factors.putAll(values.fixedFactors("v", layer));
    }
    return factors;
  }

  /** Queues a copy of one page in every layer. */
  void copy(PagePool.Copy copy) {
    tokenStores().values().forEach(store -> PageStore.copy(store, copy));
    summaries.copy(copy);
  }

  /** Queues copies from some slots to others, one after another, in every layer. */
  void copyTokens(DeviceStream stream, long[] from, long[] to) {
    for (Tensor store : tokenStores().values()) {
      Tensor slots = PageStore.byToken(store);
      Copies.copyRows(stream, slots, to, slots, from);
    }
  }

  /**
   * Queues, in every layer, the summaries of the blocks that one sequence has completed between two
   * lengths. The table has one row.
   */
  void summarize(DeviceStream stream, Tensor table, Tensor twoLengths) {
    for (int layer = 0; layer < summaries.pages().size(0); layer++) {
      Slots stored =
          Slots.EMPTY
              .with(Slot.K, keys.pages(layer))
              .with(Slot.PAGE_TABLE, table)
              .with(Slot.K_LEN, twoLengths.slice(0, 1, 2));
      Quantization scales = keys.quantization(layer).orElse(null);
      stored = scales == null ? stored : stored.with(Slot.K_SCALE, Slot.K_ZERO, scales);
      summaries.of(layer).update(stream, new Operands(), stored, twoLengths.slice(0, 0, 1)).run();
    }
  }
}
