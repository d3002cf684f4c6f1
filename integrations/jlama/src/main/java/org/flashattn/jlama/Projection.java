package org.flashattn.jlama;

import com.github.tjake.jlama.math.VectorMath;
import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.operations.TensorOperations;
import com.github.tjake.jlama.tensor.operations.TensorOperationsProvider;
import java.util.Optional;

/** A linear layer, computed by Jlama on its threads. */
record Projection(AbstractTensor<?, ?> weights, Optional<AbstractTensor<?, ?>> bias) {
  void multiply(AbstractTensor<?, ?> input, AbstractTensor<?, ?> into) {
    TensorOperations operations = TensorOperationsProvider.get();
    int inputs = input.shape().last();
    VectorMath.pchunk(
        0,
        into.shape().last(),
        (first, count) ->
            operations.dotProductChunk(into, input, weights, 0, inputs, first, count));
  }

  void addBias(AbstractTensor<?, ?> to) {
    bias.ifPresent(row -> TensorOperationsProvider.get().accumulate(to, row, 0, to.shape().last()));
  }

  void apply(AbstractTensor<?, ?> input, AbstractTensor<?, ?> into) {
    multiply(input, into);
    addBias(into);
  }
}
