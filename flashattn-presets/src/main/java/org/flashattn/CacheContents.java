package org.flashattn;

import java.util.ArrayList;
import java.util.List;

/**
 * What a cache's pages hold, for all layers.
 *
 * @param values null in a latent cache
 */
record CacheContents(PageStore keys, PageStore values, int valueSize, SummaryStore summaries) {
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
  List<Tensor> tokenStores() {
    List<Tensor> stores = new ArrayList<>(keys.tensors());
    if (!isLatent()) {
      stores.addAll(values.tensors());
    }
    return stores;
  }

  /** Queues a copy of one page in every layer. */
  void copy(PagePool.Copy copy) {
    tokenStores().forEach(store -> PageStore.copy(store, copy));
    summaries.copy(copy);
  }
}
