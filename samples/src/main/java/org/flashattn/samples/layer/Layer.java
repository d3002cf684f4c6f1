package org.flashattn.samples.layer;

import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/**
 * The tensors of a self-attention layer, which belong to a stream.
 *
 * @param stream the stream that owns the tensors
 * @param shape the sizes and the mask
 * @param scoring what is done to the scores
 * @param q the queries
 * @param k the keys
 * @param v the values
 * @param out the output
 */
public record Layer(
    DeviceStream stream,
    LayerShape shape,
    Scoring scoring,
    Tensor q,
    Tensor k,
    Tensor v,
    Tensor out) {
  /** Allocates a layer and leaves its inputs to be filled. */
  public static Layer allocate(DeviceStream stream, LayerShape shape, DataType type) {
    long[] queries = shape.tensorShape(shape.queryHeads());
    long[] keys = shape.tensorShape(shape.keyHeads());
    return new Layer(
        stream,
        shape,
        Scoring.PLAIN,
        stream.tensor(type, queries),
        stream.tensor(type, keys),
        stream.tensor(type, keys),
        stream.tensor(type, queries));
  }

  /** Allocates a layer with random normal inputs. */
  public static Layer random(
      DeviceStream stream, LayerShape shape, DataType type, RandomPool numbers) {
    Layer layer = allocate(stream, shape, type);
    numbers.fill(layer.q);
    numbers.fill(layer.k);
    numbers.fill(layer.v);
    return layer;
  }

  /** Returns a layer with the same tensors and another scoring. */
  public Layer with(Scoring other) {
    return new Layer(stream, shape, other, q, k, v, out);
  }

  /** Prepares the forward call, which writes {@link #out}. */
  public PreparedCall prepare() {
    AttentionInputs inputs = scoring.addTo(AttentionInputs.of(q, k, v), stream, shape.queryHeads());
    if (shape.isRagged()) {
      int[] starts = shape.offsets();
      Tensor offsets = stream.tensor(DataType.INT32, starts.length).copyFrom(starts);
      inputs = inputs.queryOffsets(offsets).keyOffsets(offsets);
    }
    return scoring.addTo(shape.mask().attention()).prepare(stream, inputs, AttentionResult.of(out));
  }

  /**
   * Compares sampled rows of the output with plain attention in fp64.
   *
   * @return the largest relative error of a row
   * @throws IllegalStateException if that is more than rounding explains
   */
  public double check() {
    stream.synchronize();
    return new SampledCheck(shape, scoring, q, out, this::head).largestError();
  }

  private SampledCheck.Head head(int sequence, int keyHead) {
    return new SampledCheck.Head(
        shape.headOf(k, sequence, keyHead).toFloatArray(),
        shape.headOf(v, sequence, keyHead).toFloatArray(),
        key -> key);
  }
}
