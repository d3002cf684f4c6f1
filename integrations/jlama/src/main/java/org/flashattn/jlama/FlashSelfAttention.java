package org.flashattn.jlama;

import com.github.tjake.jlama.math.VectorMath;
import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.model.CausalSelfAttention;
import com.github.tjake.jlama.safetensors.Config;
import com.github.tjake.jlama.tensor.AbstractTensor;
import com.github.tjake.jlama.tensor.KvBufferCache.KvBuffer;
import java.util.List;
import java.util.Optional;
import java.util.function.Consumer;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Softmax;
import org.flashattn.Tensor;

/** One layer's attention, between Jlama's own projections. */
final class FlashSelfAttention extends CausalSelfAttention {
  private final AbstractModel model;
  private final Config config;
  private final int layer;
  private final Streams streams;
  private final Attention attention;
  private final Projection queries;
  private final Projection keys;
  private final Projection values;
  private final Projection outputs;

  FlashSelfAttention(AbstractModel model, CausalSelfAttention original, Streams streams) {
    super(model, Internals.layer(original), null, null, null, null);
    this.model = model;
    this.streams = streams;
    config = model.getConfig();
    layer = Internals.layer(original);
    Attention scaled = Attention.causal().scale(Internals.scale(original));
    Float softcap = config.attnLogitSoftCapping;
    attention = softcap == null ? scaled : scaled.softcap(softcap);
    queries = Internals.projection(original, "queryAttn");
    keys = Internals.projection(original, "keyAttn");
    values = Internals.projection(original, "valueAttn");
    outputs = Internals.projection(original, "outputProjection");
  }

  @Override
  @SuppressWarnings("rawtypes") // Jlama's signature
  public AbstractTensor forward(
      AbstractTensor input,
      int start,
      KvBuffer memory,
      Optional<Consumer<List<AbstractTensor>>> reducer) {
    int tokens = input.shape().first();
    int width = config.numberOfHeads * config.headSize;
    try (AbstractTensor<?, ?> q = model.makeDenseTensor(tokens, width);
        AbstractTensor<?, ?> k = model.makeDenseTensor(tokens, config.kvLength);
        AbstractTensor<?, ?> v = model.makeDenseTensor(tokens, config.kvLength);
        AbstractTensor<?, ?> out = model.makeDenseTensor(tokens, width)) {
      queries.apply(input, q);
      keys.apply(input, k);
      values.apply(input, v);
      int size = config.headSize;
      int end = start + tokens;
      Pages.open(memory, layer, end);
      Pages allKeys = new Pages(memory.getKeyTensorsUptoPosition(layer, end - 1), end, size);
      Pages allValues = new Pages(memory.getValTensorsUptoPosition(layer, end - 1), end, size);
      streams.use(
          scope -> {
            Tensor newQueries = scope.heads(q, size);
            Tensor newKeys = scope.heads(k, size);
            Rotation.apply(scope, config, start, newQueries, newKeys);
            allKeys.store(scope, newKeys);
            allValues.store(scope, scope.heads(v, size));
            attend(scope, newQueries, allKeys, allValues, scope.heads(out, size));
          });

      AbstractTensor result = model.makeDenseTensor(tokens, config.embeddingLength);
      try (AbstractTensor<?, ?> operand = Internals.asOperand(model, out)) {
        outputs.multiply(operand, result);
      }
      reducer.ifPresent(reduce -> reduce.accept(List.of(result)));
      outputs.addBias(result);
      return result;
    }
  }

  /** A prompt can afford to copy all its keys together. One token takes them group by group. */
  private void attend(Scope scope, Tensor q, Pages k, Pages v, Tensor out) {
    if (q.size(1) > 1 || k.groups() == 1) {
      AttentionInputs inputs = AttentionInputs.of(q, k.all(scope), v.all(scope));
      attention.forward(scope.stream(), inputs, AttentionResult.of(out));
      return;
    }
    Tensor parts = scope.tensor(q.type(), k.groups(), 1, 1, q.size(2), q.size(3));
    Tensor lses = scope.tensor(DataType.FP32, k.groups(), 1, 1, q.size(2));
    VectorMath.pfor(
        0,
        k.groups(),
        group ->
            streams.use(
                own ->
                    attention.forward(
                        own.stream(),
                        AttentionInputs.of(q, k.group(own, group), v.group(own, group)),
                        AttentionResult.of(parts.select(0, group), lses.select(0, group)))));
    Softmax.merge(scope.stream(), AttentionResult.of(parts, lses), AttentionResult.of(out));
  }
}
