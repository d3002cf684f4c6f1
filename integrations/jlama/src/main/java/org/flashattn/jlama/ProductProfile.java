package org.flashattn.jlama;

import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.operations.TensorOperationsProvider;

/**
 * Keeps Jlama's products with the weights as fast as they are beside its own attention.
 *
 * <p>Jlama calls all its product kernels from one place. Without its attention, HotSpot sees only
 * two of them there, and may inline them. Their vectors are then boxed, and the model runs five
 * times as slowly. So HotSpot is shown three other kernels first.
 */
final class ProductProfile {
  private static final int[][] KERNEL_SHAPES = {{1, 1}, {1, 4}, {4, 1}};
  private static final int DEPTH = 16;
  private static final int ROUNDS = 500; // HotSpot profiles a method only after its first 200 calls

  private ProductProfile() {}

  static void widen(AbstractModel model) {
    for (int round = 0; round < ROUNDS; round++) {
      for (int[] shape : KERNEL_SHAPES) {
        try (AbstractTensor<?, ?> a = model.makeDenseTensor(shape[0], DEPTH);
            AbstractTensor<?, ?> b = model.makeDenseTensor(shape[1], DEPTH);
            AbstractTensor<?, ?> product = model.makeDenseTensor(shape[0], shape[1])) {
          TensorOperationsProvider.get().batchDotProduct(product, a, b, 0, 0, DEPTH);
        }
      }
    }
  }
}
