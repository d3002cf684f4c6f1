package org.flashattn.samples.layer;

import java.util.BitSet;
import java.util.Collections;
import java.util.Optional;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerResult;
import org.flashattn.Tensor;

/**
 * The tensors of a self-attention layer, which belong to a stream.
 *
 * @param stream the stream that owns the tensors
 * @param shape the sizes and the mask
 * @param scoring what is done to the scores
 * @param bias what is then added to them: [1, heads, longest length, longest length]
 * @param q the queries
 * @param k the keys
 * @param v the values
 * @param out the output
 */
public record Layer(
    DeviceStream stream,
    LayerShape shape,
    Scoring scoring,
    Optional<Tensor> bias,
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
        Optional.empty(),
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
    return new Layer(stream, shape, other, bias, q, k, v, out);
  }

  /** Returns a layer with the same tensors and a random normal bias, which its sequences share. */
  public Layer withBias(RandomPool numbers) {
    int longest = Collections.max(shape.lengths());
    Tensor table = stream.tensor(q.type(), 1, shape.queryHeads(), longest, longest);
    numbers.fill(table);
    return new Layer(stream, shape, scoring, Optional.of(table), q, k, v, out);
  }

  /** Prepares the forward call, which writes {@link #out}. */
  public PreparedCall prepare() {
    return prepare(Precision.EXACT);
  }

  /** As {@link #prepare()}, with leave to be less accurate. */
  public PreparedCall prepare(Precision precision) {
    return attention().precision(precision).prepare(stream, inputs(), AttentionResult.of(out));
  }

  /**
   * Quantises a dense layer's inputs now, to the types of an 8-bit precision and with a scale for
   * each sequence and head. Prepares the forward call on the codes.
   */
  public PreparedCall prepareQuantised(Precision precision) {
    Quantizer fp8 = Quantizer.perHead(DataType.E4M3);
    Quantizer forScores = precision == Precision.INT8 ? Quantizer.perHead(DataType.INT8) : fp8;
    QuantizerResult queries = forScores.quantize(stream, q);
    QuantizerResult keys = forScores.quantize(stream, k);
    QuantizerResult values = fp8.quantize(stream, v);
    AttentionInputs inputs =
        inputs(queries.codes(), keys.codes(), values.codes())
            .queryQuantization(queries.quantization())
            .keyQuantization(keys.quantization())
            .valueQuantization(values.quantization());
    return attention().prepare(stream, inputs, AttentionResult.of(out));
  }

  Attention attention() {
    return scoring.addTo(shape.mask().attention());
  }

  AttentionInputs inputs() {
    return inputs(q, k, v);
  }

  /** For a layer whose sequences have one length. */
  BlockSource blocks() {
    int length = shape.lengths().get(0);
    return new BlockSource(
        stream, shape, inputs(), q, out, reader(k), reader(v), (sequence, key) -> sequence, length);
  }

  private BlockSource.Reader reader(Tensor tensor) {
    return (sequence, head, tokens) -> gather(shape.headOf(tensor, sequence, head), tokens);
  }

  /** Packs the rows on the device, since each strided copy to the host would wait for it. */
  private float[] gather(Tensor rows, BitSet which) {
    try (Tensor packed = stream.tensor(rows.type(), which.cardinality(), rows.size(1))) {
      int filled = 0;
      for (int from = which.nextSetBit(0); from >= 0; ) {
        int to = which.nextClearBit(from);
        packed.slice(0, filled, (long) filled + to - from).copyFrom(rows.slice(0, from, to));
        filled += to - from;
        from = which.nextSetBit(to);
      }
      return packed.toFloatArray();
    }
  }

  private AttentionInputs inputs(Tensor queries, Tensor keys, Tensor values) {
    AttentionInputs inputs =
        scoring.addTo(AttentionInputs.of(queries, keys, values), stream, shape.queryHeads());
    if (shape.isRagged()) {
      int[] starts = shape.offsets();
      Tensor offsets = stream.tensor(DataType.INT32, starts.length).copyFrom(starts);
      inputs = inputs.queryOffsets(offsets).keyOffsets(offsets);
    }
    return bias.map(inputs::bias).orElse(inputs);
  }

  /**
   * Compares sampled rows of the output with plain attention in fp64.
   *
   * @return the largest relative error of a row
   * @throws IllegalStateException if that is more than rounding explains
   */
  public double check() {
    return check(Precision.EXACT);
  }

  /** As {@link #check()}, allowing what a precision loses on random inputs. */
  public double check(Precision precision) {
    return sampledCheck().largestError(precision);
  }

  /** Measures the output of the first sequence's first heads against plain attention in fp64. */
  public Deviation deviation(int heads) {
    return sampledCheck().deviation(heads);
  }

  private SampledCheck sampledCheck() {
    stream.synchronize();
    return new SampledCheck(shape, scoring, bias, q, out, this::head);
  }

  private SampledCheck.Head head(int sequence, int keyHead) {
    return new SampledCheck.Head(
        shape.headOf(k, sequence, keyHead).toFloatArray(),
        shape.headOf(v, sequence, keyHead).toFloatArray(),
        key -> key);
  }
}
