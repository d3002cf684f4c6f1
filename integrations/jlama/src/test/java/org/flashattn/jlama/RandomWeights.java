package org.flashattn.jlama;

import com.github.tjake.jlama.model.DistributedContext;
import com.github.tjake.jlama.safetensors.Config;
import com.github.tjake.jlama.safetensors.DType;
import com.github.tjake.jlama.safetensors.TensorInfo;
import com.github.tjake.jlama.safetensors.WeightLoader;
import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.FloatBufferTensor;
import java.util.Map;
import java.util.Random;

/** The weights of a model with Llama's names, each drawn from its name. */
final class RandomWeights implements WeightLoader {
  private final Config config;

  RandomWeights(Config config) {
    this.config = config;
  }

  @Override
  public AbstractTensor<?, ?> load(
      String name, DistributedContext context, boolean sparseRows, boolean sparseColumns) {
    int model = config.embeddingLength;
    int heads = config.numberOfHeads * config.headSize;
    String[] words = name.split("\\.", -1);
    int[] shape =
        switch (words[words.length - 2]) {
          case "q_proj" -> new int[] {heads, model};
          case "k_proj", "v_proj" -> new int[] {config.kvLength, model};
          case "o_proj" -> new int[] {model, heads};
          case "gate_proj", "up_proj" -> new int[] {config.hiddenLength, model};
          case "down_proj" -> new int[] {model, config.hiddenLength};
          case "embed_tokens" -> new int[] {config.vocabularySize, model};
          default -> new int[] {1, model};
        };
    if (name.endsWith("bias")) {
      shape = new int[] {1, shape[0]};
    }
    double spread = shape[0] == 1 ? 1 : 1 / Math.sqrt(shape[1]);
    Random random = new Random(name.hashCode());
    FloatBufferTensor tensor = new FloatBufferTensor(shape);
    for (int i = 0; i < shape[0] * shape[1]; i++) {
      tensor.set((float) (spread * random.nextGaussian()), i / shape[1], i % shape[1]);
    }
    return tensor;
  }

  @Override
  public Map<String, String> metadata() {
    return Map.of();
  }

  @Override
  public Map<String, TensorInfo> tensorInfoMap() {
    return Map.of();
  }

  @Override
  public DType getModelDType() {
    return DType.F32;
  }

  @Override
  public void close() {}
}
