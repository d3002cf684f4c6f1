package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;

import java.util.function.Consumer;

/** The settings of a {@link KvCache}. Each method changes this builder, which is for one thread. */
public final class KvCacheBuilder {

  private final DeviceStream stream;
  private final CacheSettings settings = new CacheSettings();

  KvCacheBuilder(DeviceStream stream) {
    this.stream = stream;
  }

  /**
   * {@return this builder}
   *
   * @param layers the model's number of attention layers
   */
  public KvCacheBuilder layers(int layers) {
    settings.layers = requireWithin("layers", layers, 1, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param heads the key heads of a layer
   */
  public KvCacheBuilder heads(int heads) {
    settings.common.heads(heads);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param headSize the channels of a key, 1 to 576
   */
  public KvCacheBuilder headSize(int headSize) {
    settings.common.headSize(headSize);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param valueSize the channels of a value; by default the head size
   */
  public KvCacheBuilder valueSize(int valueSize) {
    settings.common.valueSize(valueSize);
    return this;
  }

  /**
   * {@return this builder, for a {@linkplain AttentionInputs#latent latent} cache, which stores
   * only keys}
   *
   * @param valueSize how many of a key's first channels are its value, at most the head size
   */
  public KvCacheBuilder latent(int valueSize) {
    valueSize(valueSize);
    settings.latent = true;
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param pageSize the tokens in a page; 16 by default
   */
  public KvCacheBuilder pageSize(int pageSize) {
    settings.pageSize = requireWithin("pageSize", pageSize, 1, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param pages how many pages there are, each with room in every layer but those that have {@link
   *     #windowPages}
   */
  public KvCacheBuilder pages(int pages) {
    settings.pages = requireWithin("pages", pages, 1, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder} A sequence holds those from its window before its last step to its end.
   *
   * @param pages how many pages the layers with a {@linkplain CacheLayerBuilder#windowLeft window}
   *     have, for each size of window; by default as many as {@link #pages}
   */
  public KvCacheBuilder windowPages(int pages) {
    settings.windowPages = requireWithin("windowPages", pages, 1, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder, with one layer that differs from the others}
   *
   * @param layer the layer, from 0
   * @param differences sets them, as in {@code own -> own.windowLeft(1023).heads(4)}
   */
  public KvCacheBuilder layer(int layer, Consumer<CacheLayerBuilder> differences) {
    requireNonNull(differences, "differences is null")
        .accept(settings.differences.computeIfAbsent(layer, key -> new CacheLayerBuilder()));
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param type how keys and values are stored; any but INT32 and BOOL. The integer types need
   *     {@link #quantization} or {@link #dynamicScales}, which is the default for fp8. MLA656 needs
   *     a head size of 576 and {@link #latent latent(512)}, and takes neither of those nor {@link
   *     #summaries}
   */
  public KvCacheBuilder type(DataType type) {
    settings.common.type(type);
    return this;
  }

  /**
   * {@return this builder, with fixed scales for one layer of an 8-bit cache} Every 8-bit layer
   * then needs them. Keep their tensors open while the cache is in use.
   *
   * @param layer the layer, from 0
   * @param keys of shape [1, 1, heads or 1, head size or 1]
   * @param values as keys, with the value size
   */
  public KvCacheBuilder quantization(int layer, Quantization keys, Quantization values) {
    requireNonNull(values, "values is null");
    quantization(layer, keys);
    settings.valueQuantizations.put(layer, values);
    return this;
  }

  /**
   * {@return this builder, with fixed scales for one layer of an 8-bit {@link #latent} cache} Keep
   * their tensors open while the cache is in use.
   *
   * @param layer the layer, from 0
   * @param keys of shape [1, 1, heads or 1, head size or 1]. The tuned kernels take one scale
   */
  public KvCacheBuilder quantization(int layer, Quantization keys) {
    settings.keyQuantizations.put(layer, requireNonNull(keys, "keys is null"));
    settings.valueQuantizations.remove(layer);
    return this;
  }

  /**
   * {@return this builder, with a scale for each token and head of the 8-bit layers} Any {@link
   * Append} computes them. An unsigned type's zero point is the middle of its range. The fp8 types
   * have these unless they are given a {@link #quantization}.
   */
  public KvCacheBuilder dynamicScales() {
    settings.dynamicScales = true;
    return this;
  }

  /**
   * {@return this builder, with summaries for a {@link BlockSelection}} Any {@link Append} keeps
   * them up to date, and they follow their sequence when it is forked or truncated. In each layer
   * without a window a page takes one more FP32 key for each block, or part of one, that it has
   * room for.
   *
   * @param blockSize the selection's, a positive multiple of 64. It need not fit the page size
   */
  public KvCacheBuilder summaries(int blockSize) {
    settings.summaryBlock = Summaries.requireBlockSize(blockSize);
    return this;
  }

  /**
   * {@return this builder, with learned {@link #summaries} for one layer in place of means} Keep
   * the tensor open and unchanged while the cache is in use.
   *
   * @param layer the layer, from 0
   * @param weights as for {@link BlockSelection#weights}
   */
  public KvCacheBuilder summaryWeights(int layer, Tensor weights) {
    settings.summaryWeights.put(layer, requireNonNull(weights, "weights is null"));
    return this;
  }

  /**
   * {@return a cache with every page free, which is freed when it or the stream is closed}
   *
   * @throws IllegalStateException if a setting that has no default is missing
   * @throws DeviceOutOfMemoryException if the device has no room for the pages
   */
  public KvCache build() {
    settings.validate(stream.device());
    return Allocations.allOrNone(stream, memory -> new KvCache(stream, settings, memory));
  }
}
