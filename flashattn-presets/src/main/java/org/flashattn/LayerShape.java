package org.flashattn;

import static org.flashattn.CacheSettings.requireWithin;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MLA656_HEAD_SIZE;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MLA656_VALUE_SIZE;

/**
 * What one layer of a cache stores for a token, and for how long.
 *
 * @param windowLeft {@link PagePool#NO_WINDOW} if it keeps every token
 */
record LayerShape(
    DataType type,
    int heads,
    int headSize,
    int valueSize,
    boolean latent,
    boolean dynamicScales,
    int windowLeft) {

  static boolean takesScales(DataType type) {
    return type.isQuantized() && type != DataType.MLA656;
  }

  boolean hasWindow() {
    return windowLeft != PagePool.NO_WINDOW;
  }

  void validate() {
    requireWholeElements("headSize", headSize);
    if (latent) {
      requireWithin("a latent cache's valueSize", valueSize, 1, headSize);
    } else {
      requireWholeElements("valueSize", valueSize);
    }
    if (type == DataType.MLA656
        && !(latent
            && valueSize == FLASHATTN_MLA656_VALUE_SIZE
            && headSize == FLASHATTN_MLA656_HEAD_SIZE)) {
      throw new IllegalArgumentException(
          "headSize is %s and latent is %s; expected %s and %s, for MLA656"
              .formatted(
                  headSize,
                  latent ? valueSize : "not set",
                  FLASHATTN_MLA656_HEAD_SIZE,
                  FLASHATTN_MLA656_VALUE_SIZE));
    }
  }

  /** The text by which a {@link SavedSequence} is matched with a cache. Files hold it. */
  String describe() {
    return "type=%s heads=%s head_size=%s value_size=%s".formatted(type, heads, headSize, valueSize)
        + (latent ? " latent" : "")
        + (takesScales(type) ? " scales=" + (dynamicScales ? "dynamic" : "fixed") : "")
        + (hasWindow() ? " window_left=" + windowLeft : "");
  }

  private void requireWholeElements(String name, int channels) {
    if (channels % type.channels() != 0) {
      throw new IllegalArgumentException(
          "%s is %s; expected an even number, for %s".formatted(name, channels, type));
    }
  }
}
