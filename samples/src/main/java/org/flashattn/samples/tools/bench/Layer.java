package org.flashattn.samples.tools.bench;

import java.util.Collections;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.KeyStore;
import org.flashattn.samples.check.OutputCheck;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.Window;

/** A row's call of forward attention while it is put together, and the check of its output. */
final class Layer {
  final DeviceStream stream;
  final Shape shape;

  /** As the shape, with the number of each sequence's queries as its length. */
  final Shape queries;

  final KeyStore store;
  final Tensor q;
  final Tensor out;
  final OutputCheck check;

  /** Options replace this with one that has them. */
  Attention attention;

  /** Null if the call has none. */
  Tensor bias;

  private Supplier<AttentionInputs> inputs;

  private Layer(
      DeviceStream stream,
      Shape shape,
      List<Integer> queries,
      KeyStore store,
      Tensor q,
      long valueSize,
      Supplier<AttentionInputs> inputs) {
    this.stream = stream;
    this.shape = shape;
    this.queries = shape.withLengths(queries);
    this.store = store;
    this.q = q;
    this.inputs = inputs;
    long[] sizes = q.shape();
    sizes[sizes.length - 1] = valueSize;
    out = stream.tensor(q.type(), sizes);
    check = new OutputCheck(shape, queries, q, out, store);
    attention = shape.isCausal() ? Attention.causal() : Attention.full();
    if (shape.window().left() < Window.UNLIMITED) {
      attention = attention.windowLeft(shape.window().left());
    }
  }

  static Layer of(Activations x) {
    return of(x, AttentionInputs.of(x.q(), x.k(), x.v()));
  }

  /** Attends to other tensors, such as 8-bit codes, that stand for the activations. */
  static Layer of(Activations x, AttentionInputs inputs) {
    Shape shape = x.shape();
    Layer layer =
        new Layer(x.stream(), shape, shape.lengths(), x, x.q(), shape.headSize(), () -> inputs);
    if (shape.isRagged()) {
      Tensor offsets = layer.queryOffsets();
      layer.addInput(given -> given.queryOffsets(offsets).keyOffsets(offsets));
    }
    return layer;
  }

  /** Cross-attention: so many random queries for each sequence of a dense batch. */
  static Layer of(Trial trial, Activations x, int queries) {
    Shape shape = x.shape();
    Tensor q =
        trial.random(x.q().type(), shape.batch(), queries, shape.queryHeads(), shape.headSize());
    List<Integer> counts = Collections.nCopies(shape.batch(), queries);
    AttentionInputs inputs = AttentionInputs.of(q, x.k(), x.v());
    return new Layer(x.stream(), shape, counts, x, q, shape.headSize(), () -> inputs);
  }

  /** Attends random queries, each sequence's last tokens, to a cache. */
  static Layer of(Trial trial, RandomCache cache, int queries) {
    DataType type = cache.type.bits() < 16 ? DataType.BF16 : cache.type;
    List<Integer> counts = Collections.nCopies(cache.shape.batch(), queries);
    return of(trial, cache, type, counts, /* ragged= */ false);
  }

  /** Likewise, with a number of queries for each sequence. Unless q is ragged, they are equal. */
  static Layer of(
      Trial trial, RandomCache cache, DataType type, List<Integer> queries, boolean ragged) {
    Shape shape = cache.shape;
    int tokens = queries.stream().reduce(0, Integer::sum);
    Tensor all = trial.random(type, tokens, shape.queryHeads(), shape.headSize());
    Tensor q = ragged ? all : all.reshape(shape.batch(), queries.get(0), all.size(1), all.size(2));
    Layer layer =
        new Layer(
            trial.stream(), shape, queries, cache, q, cache.valueSize, () -> cache.newCopy(q));
    if (ragged) {
      Tensor offsets = layer.queryOffsets();
      layer.addInput(given -> given.queryOffsets(offsets));
    }
    return layer;
  }

  private Tensor queryOffsets() {
    int[] starts = IntStream.rangeClosed(0, queries.batch()).map(queries::start).toArray();
    return stream.tensor(DataType.INT32, starts.length).copyFrom(starts);
  }

  void addInput(UnaryOperator<AttentionInputs> input) {
    Supplier<AttentionInputs> before = inputs;
    inputs = () -> input.apply(before.get());
  }

  void addBias(Tensor terms) {
    bias = terms;
    addInput(given -> given.bias(terms));
  }

  /** Returns the inputs. If they have a cache, it is a new copy each time. */
  AttentionInputs newInputs() {
    return inputs.get();
  }

  PreparedCall prepare() {
    return prepare(newInputs());
  }

  PreparedCall prepare(AttentionInputs given) {
    return attention.prepare(stream, given, AttentionResult.of(out));
  }

  double largestError() {
    return check.largestError(Precision.EXACT);
  }
}
