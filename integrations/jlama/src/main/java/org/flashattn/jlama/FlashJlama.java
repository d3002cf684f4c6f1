package org.flashattn.jlama;

import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.model.CausalSelfAttention;
import com.github.tjake.jlama.model.TransformerBlock;
import com.github.tjake.jlama.safetensors.Config;
import com.github.tjake.jlama.safetensors.DType;
import java.util.LinkedHashMap;
import java.util.Map;
import org.flashattn.peer.FlashAttn;

/**
 * Puts a loaded Jlama model's attention on flashattn's CPU kernels.
 *
 * <pre>{@code
 * AbstractModel model = ModelSupport.loadModel(folder, DType.F32, DType.I8);
 * FlashJlama.install(model);
 * }</pre>
 *
 * <p>Keys and values stay in Jlama's buffers and in its form, so a conversation goes on across
 * {@link #install} and {@link #close}.
 */
public final class FlashJlama implements AutoCloseable {
  private final Streams streams = new Streams();
  private final Map<TransformerBlock, CausalSelfAttention> originals = new LinkedHashMap<>();

  private FlashJlama() {}

  /**
   * Replaces the attention of each of a model's layers. Call it before other threads use the model.
   *
   * @param model a model that Jlama has loaded
   * @return a handle, whose {@link #close} gives the model its own attention back
   * @throws IllegalArgumentException if the model cannot be served; it is then unchanged
   * @throws IllegalStateException for another version of Jlama, or a model that has it installed
   */
  public static synchronized FlashJlama install(AbstractModel model) {
    Internals.requireVersion();
    requireServable(model);
    FlashJlama handle = new FlashJlama();
    for (TransformerBlock block : Internals.blocks(model)) {
      CausalSelfAttention attention = Internals.attention(block);
      if (attention instanceof FlashSelfAttention) {
        throw new IllegalStateException("flashattn is already installed in this " + nameOf(model));
      }
      if (attention.getClass() != CausalSelfAttention.class) {
        throw refusal(model, "its attention is a " + attention.getClass().getName());
      }
      handle.originals.put(block, attention);
    }
    // If the native library cannot be loaded, this throws before the model is changed.
    handle.streams.use(unused -> {});
    ProductProfile.widen(model);
    handle.originals.forEach(
        (block, original) ->
            Internals.setAttention(block, new FlashSelfAttention(model, original, handle.streams)));
    return handle;
  }

  /**
   * Gives the model its own attention back, and frees the scratch memory. Calls under way finish.
   */
  @Override
  public void close() {
    synchronized (FlashJlama.class) {
      originals.forEach(Internals::setAttention);
      originals.clear();
    }
    streams.close();
  }

  private static void requireServable(AbstractModel model) {
    Config config = model.getConfig();
    DType working = model.getWorkingDType();
    if (config.dctx().hasModelShard()) {
      throw refusal(model, "its heads are divided among several workers");
    }
    if (config.dctx().headEnd < config.numberOfHeads) {
      throw refusal(
          model,
          "Jlama attends with only %d of its %d heads, so the results would differ"
              .formatted(config.dctx().headEnd, config.numberOfHeads));
    }
    if (working != DType.F32) {
      throw refusal(model, "its working memory is " + working + "; expected F32");
    }
    if (config.headSize > FlashAttn.FLASHATTN_MAX_HEAD_SIZE) {
      throw refusal(model, "its heads have " + config.headSize + " channels");
    }
  }

  private static IllegalArgumentException refusal(AbstractModel model, String reason) {
    return new IllegalArgumentException("flashattn cannot serve " + nameOf(model) + ": " + reason);
  }

  private static String nameOf(AbstractModel model) {
    return model.getClass().getSimpleName();
  }
}
