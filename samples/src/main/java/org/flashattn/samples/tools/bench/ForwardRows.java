package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;

import java.util.List;
import java.util.Optional;
import java.util.function.BiConsumer;
import java.util.function.DoubleSupplier;
import java.util.stream.Stream;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerResult;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.OutputCheck;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;

/** The kinds of row that run ordinary forward attention: prompts and decoding. */
final class ForwardRows {
  private static final int DECODING_CALLS_PER_GRAPH = 16;

  /** A GPU's calls take turns on caches of up to this size together, far more than L2 holds. */
  private static final long ROTATED_BYTES = 1L << 29;

  private static final String AS_IF_DENSE = "the rate counts dense attention's work";

  private ForwardRows() {}

  /** A whole prompt, with any options, over contiguous keys or shuffled pages. */
  static Row.Setup prompt(Words words, Recording recording) {
    Shape shape = words.shape();
    DataType type = words.type();
    boolean recorded = words.has("recorded");
    int pageSize = recorded ? 0 : words.optionalNumber("paged");
    DataType queryType = words.queryType(type);
    boolean mayCross = pageSize == 0 && !shape.isCausal() && !shape.isRagged();
    int queries = mayCross ? words.optionalNumber("q") : 0;
    Optional<StatedMask> stated =
        pageSize > 0 || queries > 0 ? Optional.empty() : StatedMask.take(words, shape);
    Optional<Logits> logits = pageSize > 0 || queries > 0 ? Optional.empty() : Logits.take(words);
    BiConsumer<Layer, Trial> options = Options.take(words);
    Optional<Sparsity> sparsity = Sparsity.take(words);
    return trial -> {
      Layer layer;
      if (pageSize > 0) {
        RandomCache cache = RandomCache.of(trial, shape, type, pageSize);
        layer = Layer.of(trial, cache, queryType, shape.lengths(), shape.isRagged());
      } else {
        Activations x =
            recorded ? recording.load(trial.stream(), shape, type) : trial.activations(shape, type);
        logits.ifPresent(given -> given.applyTo(x));
        layer = queries > 0 ? Layer.of(trial, x, queries) : Layer.of(x);
      }
      stated.ifPresent(form -> form.applyTo(layer));
      options.accept(layer, trial);
      double share = stated.map(StatedMask::shareOfWork).orElse(1.0);
      double flops = shape.flops() * share * layer.queries.length() / shape.length();
      if (sparsity.isPresent()) {
        Work work = Work.flops(flops * sparsity.get().shareOfWork());
        return sparse(trial, layer, sparsity.get(), work, /* decoding= */ false);
      }
      PreparedCall call = layer.prepare();
      if (stated.isPresent()) {
        trial.note("workspace_bytes", call.plan().workspaceBytes());
        trial.remark("workspace " + Text.bytes(call.plan().workspaceBytes()));
      }
      return trial.checkAndTime(call, layer::largestError, Work.flops(flops));
    };
  }

  /** One query for each sequence, over shuffled pages. */
  static Row.Setup decoding(Words words) {
    Shape shape = words.shape();
    DataType type = words.type();
    int pageSize = words.number("paged");
    BiConsumer<Layer, Trial> options = Options.take(words);
    Optional<Sparsity> sparsity = Sparsity.take(words);
    long bytes = 2 * shape.keyBytes(type);
    return trial -> {
      Layer layer = Layer.of(trial, RandomCache.of(trial, shape, type, pageSize), 1);
      options.accept(layer, trial);
      if (sparsity.isPresent()) {
        // The chosen blocks alone are many times what L2 holds, so one cache will do.
        return sparse(trial, layer, sparsity.get(), Work.bytes(bytes), /* decoding= */ true);
      }
      return overCaches(trial, layer, bytes, Work.bytes(bytes));
    };
  }

  /** Checks and times a layer over a cache of so many bytes. */
  static DoubleSupplier overCaches(Trial trial, Layer layer, long bytes, Work work) {
    List<PreparedCall> calls = checkedTurns(trial, layer, bytes);
    return trial.timer(calls.stream().map(List::of).toList(), work, DECODING_CALLS_PER_GRAPH);
  }

  /** Returns a call for each of enough caches to exceed L2, and checks the first. */
  static List<PreparedCall> checkedTurns(Trial trial, Layer layer, long bytes) {
    long fitting = Math.min(DECODING_CALLS_PER_GRAPH, ROTATED_BYTES / bytes);
    long caches = trial.stream().device().isCpu() ? 1 : Math.max(1, fitting);
    List<PreparedCall> calls = Stream.generate(layer::prepare).limit(caches).toList();
    trial.check(calls.subList(0, 1), layer::largestError);
    return calls;
  }

  /** The time includes that of choosing the blocks. */
  private static DoubleSupplier sparse(
      Trial trial, Layer layer, Sparsity sparsity, Work work, boolean decoding) {
    if (sparsity.kind() != Sparsity.Kind.MASK) {
      trial.remark(AS_IF_DENSE);
    }
    List<PreparedCall> calls = sparsity.prepare(layer, decoding).all();
    trial.check(calls, layer::largestError);
    return trial.timer(List.of(calls), work, Trial.CALLS_PER_GRAPH);
  }

  /** A prompt with leave to be less accurate. On a recording, any error is reported and passes. */
  static Row.Setup withPrecision(Words words, Precision precision, Recording recording) {
    Shape shape = words.shape();
    DataType type = words.type();
    boolean recorded = words.has("recorded");
    return trial -> {
      Layer layer =
          Layer.of(
              recorded
                  ? recording.load(trial.stream(), shape, type)
                  : trial.activations(shape, type));
      layer.attention = layer.attention.precision(precision);
      if (recorded) {
        // It is too short for 8 bits to pay, but their error is wanted.
        layer.attention = layer.attention.batchInvariant();
      }
      return trial.checkAndTime(
          layer.prepare(),
          () ->
              recorded
                  ? report(trial, layer.check.measure(recording.queryHeads()))
                  : layer.check.largestError(precision),
          Work.flops(shape.flops()));
    };
  }

  private static double report(Trial trial, OutputCheck.Errors errors) {
    trial.note("worst_head_error", errors.worstHead());
    trial.remark(
        Text.format(
            "error %.3f%%, worst head %.3f%%", 100 * errors.overall(), 100 * errors.worstHead()));
    return errors.overall();
  }

  /** A prompt that is quantised beforehand. */
  static Row.Setup onCodes(Words words, Precision precision) {
    Shape shape = words.shape();
    return trial -> {
      Activations x = trial.activations(shape, BF16);
      Layer layer = Layer.of(x, codes(x, precision));
      return trial.checkAndTime(
          layer.prepare(), () -> layer.check.largestError(precision), Work.flops(shape.flops()));
    };
  }

  /** Quantises to the types of an 8-bit precision, with a scale for each sequence and head. */
  static AttentionInputs codes(Activations x, Precision precision) {
    Quantizer fp8 = Quantizer.perHead(DataType.E4M3);
    Quantizer forScores = precision == Precision.INT8 ? Quantizer.perHead(DataType.INT8) : fp8;
    QuantizerResult q = forScores.quantize(x.stream(), x.q());
    QuantizerResult k = forScores.quantize(x.stream(), x.k());
    QuantizerResult v = fp8.quantize(x.stream(), x.v());
    return AttentionInputs.of(q.codes(), k.codes(), v.codes())
        .queryQuantization(q.quantization())
        .keyQuantization(k.quantization())
        .valueQuantization(v.quantization());
  }

  /** A point of the curves that benchmarks/plot_lengths.py draws. It may take a second. */
  static Row.Setup atLength(Words words) {
    Shape shape = words.shape();
    Optional<Sparsity> sparsity = words.has("dense") ? Optional.empty() : Sparsity.take(words);
    return trial -> {
      Layer layer = Layer.of(trial.activations(shape, BF16));
      Sparsity.Calls calls =
          sparsity
              .map(given -> given.prepare(layer, /* decoding= */ false))
              .orElseGet(() -> new Sparsity.Calls(List.of(layer.prepare()), 0));
      trial.check(calls.all(), layer::largestError);
      long workspace =
          calls.selectionBytes()
              + calls.all().stream()
                  .mapToLong(call -> call.plan().workspaceBytes())
                  .max()
                  .orElseThrow();
      long inputs = layer.q.elements() * BF16.bits() / Byte.SIZE + 2 * shape.keyBytes(BF16);
      trial.note("workspace_bytes", workspace);
      trial.note("input_bytes", inputs);
      trial.remark("workspace " + Text.bytes(workspace) + ", inputs " + Text.bytes(inputs));
      return trial.briefTimer(calls.all());
    };
  }

  /** A long prompt, and the device memory that it takes beyond its inputs and output. */
  static Row.Setup memory(Words words) {
    Shape shape = words.shape();
    return trial -> {
      DeviceStream stream = trial.stream();
      Layer layer = Layer.of(trial.activations(shape, BF16));
      stream.synchronize();
      long freeBefore = CudaRuntime.freeBytes();
      long allocatedBefore = stream.allocatedBytes();

      PreparedCall call = layer.prepare();
      call.run();
      stream.synchronize();
      long byDriver = freeBefore - CudaRuntime.freeBytes();
      long byStream = stream.allocatedBytes() - allocatedBefore;

      // One call is already longer than a round.
      DoubleSupplier timer =
          trial.checkAndTime(call, layer::largestError, Work.flops(shape.flops()), 1);
      trial.note("extra_device_bytes", byDriver);
      trial.note("extra_stream_bytes", byStream);
      trial.remark(
          Text.format(
              "beyond inputs and output: %s by the driver, %s by the stream",
              Text.bytes(Math.max(0, byDriver)), Text.bytes(byStream)));
      return timer;
    };
  }
}
