package org.flashattn.training;

import static org.bytedeco.openblas.global.openblas_nolapack.blas_set_num_threads;
import static org.bytedeco.pytorch.global.torch.cat;
import static org.bytedeco.pytorch.global.torch.cross_entropy;
import static org.bytedeco.pytorch.global.torch.manual_seed;
import static org.bytedeco.pytorch.global.torch.randint;
import static org.bytedeco.pytorch.global.torch.set_num_threads;

import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Teaches a transformer to say random symbols backwards. Each batch is new, so the loss falls below
 * ln {@link #VOCABULARY} only as attention learns where to look.
 */
final class Training {
  static final int VOCABULARY = 16;

  private static final int SYMBOLS = 16;
  private static final int LENGTH = 2 * SYMBOLS - 1;
  private static final int BATCH = 16;
  private static final double LEARNING_RATE = 0.03;
  private static final double MOMENTUM = 0.9;

  static {
    // On a busy machine, waiting for these libraries' threads takes far longer than such small
    // work.
    set_num_threads(1);
    blas_set_num_threads(1);
  }

  private Training() {}

  /** Returns each step's loss. The seed decides the first weights and all the data. */
  @SuppressWarnings("try") // A scope frees what is made within it, without being named.
  static double[] run(int steps, long seed) {
    try (PointerScope run = new PointerScope()) {
      manual_seed(seed);
      Transformer model = new Transformer(VOCABULARY, LENGTH);
      // Not Adam, which would hide a gradient that is wrong by a constant factor.
      SGDOptions options = new SGDOptions(LEARNING_RATE);
      options.momentum().put(MOMENTUM);
      SGD optimizer = new SGD(model.parameters(), options);

      double[] losses = new double[steps];
      for (int i = 0; i < steps; i++) {
        try (PointerScope step = new PointerScope()) {
          Tensor loss = lossOnNewBatch(model);
          optimizer.zero_grad();
          loss.backward();
          optimizer.step();
          losses[i] = loss.item_double();
        }
      }
      return losses;
    }
  }

  private static Tensor lossOnNewBatch(Transformer model) {
    Tensor question =
        randint(VOCABULARY, new long[] {BATCH, SYMBOLS}, new TensorOptions(ScalarType.Long));
    Tensor answer = question.flip(1);
    Tensor tokens = cat(new TensorVector(question, answer), 1).narrow(1, 0, LENGTH);
    Tensor logits = model.logits(tokens).narrow(1, SYMBOLS - 1, SYMBOLS);
    return cross_entropy(logits.flatten(0, 1), answer.flatten());
  }
}
