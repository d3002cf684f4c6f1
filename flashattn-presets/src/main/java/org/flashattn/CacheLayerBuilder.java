package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_COUNT;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_HEADS;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_HEAD_SIZE;

/**
 * How one layer of a {@link KvCache} differs from the others, for {@link KvCacheBuilder#layer}.
 * What is not set here is as the cache's builder has it.
 */
public final class CacheLayerBuilder {
  static final int NO_SOURCE = -1;

  // A size is 0 until it is set.
  int heads;
  int headSize;
  int valueSize;
  DataType type;
  int windowLeft = PagePool.NO_WINDOW;
  int rollback;
  int source = NO_SOURCE;

  CacheLayerBuilder() {}

  /**
   * {@return this builder}
   *
   * @param heads the layer's key heads
   */
  public CacheLayerBuilder heads(int heads) {
    this.heads = requireWithin("heads", heads, 1, FLASHATTN_MAX_HEADS);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param headSize the channels of a key, 1 to 576
   */
  public CacheLayerBuilder headSize(int headSize) {
    this.headSize = requireWithin("headSize", headSize, 1, FLASHATTN_MAX_HEAD_SIZE);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param valueSize the channels of a value; by default the cache's value size if that is set, or
   *     else the layer's head size
   */
  public CacheLayerBuilder valueSize(int valueSize) {
    this.valueSize = requireWithin("valueSize", valueSize, 1, FLASHATTN_MAX_HEAD_SIZE);
    return this;
  }

  /**
   * {@return this builder}
   *
   * @param type as for {@link KvCacheBuilder#type}
   */
  public CacheLayerBuilder type(DataType type) {
    if (!requireNonNull(type, "type is null").isFloating() && !type.isQuantized()) {
      throw new IllegalArgumentException(
          "type is " + type + "; expected a floating-point or 8-bit one");
    }
    this.type = type;
    return this;
  }

  /**
   * {@return this builder, for a layer that gives back the pages behind a window} Attention over it
   * is refused unless its {@link Attention#windowLeft} or {@link Attention#chunk} reaches no
   * further. It takes its pages from {@link KvCacheBuilder#windowPages}, and keeps no summaries.
   *
   * @param left how many tokens before a step's first are kept: 127 for a window of 128
   */
  public CacheLayerBuilder windowLeft(int left) {
    windowLeft = requireWithin("windowLeft", left, 0, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder, for a layer with a window whose sequences go back more than a step} A
   * draft model's do.
   *
   * @param tokens how many tokens before its last step {@link KvCache#truncate} can take from a
   *     sequence, counted from the furthest that a step has started; 0 by default
   */
  public CacheLayerBuilder rollback(int tokens) {
    rollback = requireWithin("rollback", tokens, 0, FLASHATTN_MAX_COUNT);
    return this;
  }

  /**
   * {@return this builder, for a layer that stores nothing and attends to another's keys and
   * values} It takes no other setting, and no append: {@link KvCache.Batch#rotaryInputs} rotates
   * its queries.
   *
   * @param layer an earlier layer
   */
  public CacheLayerBuilder reads(int layer) {
    source = requireWithin("the layer that is read", layer, 0, FLASHATTN_MAX_COUNT);
    return this;
  }

  boolean hasShape() {
    return heads + headSize + valueSize > 0 || type != null || windowLeft != PagePool.NO_WINDOW;
  }
}
