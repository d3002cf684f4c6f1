package org.flashattn.plans;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.MLA656;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.plans.Sketch.HEADS;
import static org.flashattn.plans.Sketch.KEYS;
import static org.flashattn.plans.Sketch.SEQUENCES;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiFunction;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Quantization;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.QuantizerResult;
import org.flashattn.Rotary;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;

/** The calls that each row of docs/support.md stands for. */
final class Features {
  /** Plans one call. */
  interface Probe extends Function<DeviceStream, Finding> {}

  private interface Change extends UnaryOperator<Sketch> {}

  private static final List<DataType> SIXTEEN_BITS = List.of(FP16, BF16);
  private static final List<DataType> CACHE_TYPES = List.of(INT8, UINT8, UINT4X2, E4M3, E5M2);

  private static final List<Change> IN_16_BITS = each(SIXTEEN_BITS, Sketch::type);
  private static final List<Change> IN_FP32 = changes(it -> it.type(FP32));
  private static final List<Change> TUNED_SIZES =
      join(
          each(List.of(8, 32, 64, 72, 96, 160, 192, 256), (it, size) -> it.sizes(size, size)),
          changes(it -> it.sizes(192, 128), it -> it.sizes(64, 256)));
  private static final List<Change> OTHER_SIZES =
      each(List.of(1, 20, 264, 576), (it, size) -> it.sizes(size, size));
  private static final List<Change> WIDE = changes(it -> it.sizes(512, 512));
  private static final List<Change> UNALIGNED =
      changes(
          it -> it.laidOut(Features::shifted),
          it -> it.laidOut((on, type, shape) -> swapped(on, type, shape, 1, 3)));
  private static final List<Change> UNEVEN =
      changes(
          Sketch::padded, Sketch::paddedQueries, it -> it.padded().paddedQueries(), Sketch::ragged);
  private static final List<Change> BANDS =
      changes(
          option(it -> Attention.causal()),
          option(it -> Attention.causal().diagonal(0)),
          option(it -> it.windowLeft(40).windowRight(9)),
          option(it -> it.chunk(100)));
  private static final List<Change> SOFTCAP = changes(option(it -> it.softcap(30)));
  private static final List<Change> SINKS =
      changes(it -> it.with(AttentionInputs::sinks, FP32, HEADS));
  private static final List<Change> BY_POSITION =
      changes(
          it -> it.with(AttentionInputs::alibi, FP32, HEADS),
          it -> it.with(AttentionInputs::bias, FP32, 1, HEADS, KEYS, KEYS),
          it -> it.with(AttentionInputs::mask, BOOL, 1, 1, KEYS, KEYS));
  private static final List<Change> RANGES =
      changes(it -> it.with(AttentionInputs::ranges, INT32, 1, 1, KEYS, 2, 2));
  private static final List<Change> DROPOUT = changes(option(it -> it.dropout(0.1, 1, 0)));
  private static final List<Change> BLOCKS =
      changes(Sketch::blockMask, it -> it.blockLists(128), it -> it.blockLists(1));
  private static final List<Change> PAGED = each(List.of(1, 16, 256), Sketch::paged);
  private static final List<Change> DECODING =
      changes(Sketch::decoding, it -> it.decoding().paddedQueries());
  private static final List<Change> INDICES = changes(Sketch::indices);
  private static final List<Change> TREES = each(List.of(1, 64), Sketch::drafts);
  private static final List<Change> QUANTISED =
      each(CACHE_TYPES, (it, type) -> it.paged(16).cache(type));
  private static final List<Change> LATENT =
      join(
          each(SIXTEEN_BITS, (it, type) -> it.latent(512, 512).type(type)),
          each(List.of(BF16, E4M3, MLA656), (it, type) -> it.latent(576, 512).cache(type)));
  private static final List<Change> IN_8_BITS = each(List.of(INT8, E4M3, E5M2), Sketch::type);

  private final Map<String, List<Probe>> rows = new LinkedHashMap<>();
  private String table;

  private Features() {}

  /** By the table's name and the row's, as in "Forward: fp32". */
  static Map<String, List<Probe>> all() {
    Features features = new Features();
    features.forward();
    features.backward();
    features.caches();
    features.latent();
    features.selection();
    features.precision();
    features.softmax();
    return features.rows;
  }

  private void forward() {
    table = "Forward";
    forward("fp16 and bf16", IN_16_BITS);
    forward("fp32", IN_FP32);
    forward(
        "fp32 with blocks, `parents`, a quantised cache or head sizes over 256",
        cross(IN_FP32, join(BLOCKS, TREES, QUANTISED, WIDE)));
    forward("Head sizes up to 256 that are multiples of 8, also with another Dv", TUNED_SIZES);
    forward("Other head sizes, up to 576", OTHER_SIZES);
    forward(
        "Head sizes from 257 to 512 with ALiBi, bias, masks or dropout",
        cross(WIDE, join(BY_POSITION, DROPOUT)));
    forward(
        "The same over pages, in a ragged batch or over 512; and any over 256 with blocks",
        join(
            cross(WIDE, BLOCKS),
            cross(
                join(
                    cross(WIDE, join(PAGED, changes(Sketch::ragged))),
                    changes(it -> it.sizes(576, 576))),
                join(BY_POSITION, DROPOUT))));
    forward(
        "Grouped heads, heads first, and packed QKV",
        changes(
            it -> it.keyHeads(1),
            it -> it.laidOut((on, type, shape) -> swapped(on, type, shape, 1, 2)),
            it ->
                it.laidOut(
                    (on, type, shape) ->
                        on.tensor(type, shape[0], shape[1], 3, shape[2], shape[3]).select(2, 1))));
    forward("Rows that are strided, or not aligned to 16 bytes", UNALIGNED);
    forward("Padded and ragged batches", UNEVEN);
    forward("Causal masks, windows, chunks and `diagonal`", BANDS);
    forward("Softcap, ALiBi, sinks, bias and boolean masks", join(SOFTCAP, SINKS, BY_POSITION));
    forward("`ranges`", RANGES);
    forward("Dropout", DROPOUT);
    forward("Block masks and block lists", BLOCKS);
    row("Statistics and probabilities", IN_16_BITS, Finding::ofForwardWithEveryOutput);
    forward("`batchInvariant`", changes(option(Attention::batchInvariant)));
  }

  private void backward() {
    table = "Backward";
    backward("fp16 and bf16, with forward's tuned head sizes", join(IN_16_BITS, TUNED_SIZES));
    backward("fp32, with those sizes", cross(IN_FP32, TUNED_SIZES));
    backward("Other head sizes, and rows that are not aligned", join(OTHER_SIZES, UNALIGNED));
    backward("Padded and ragged batches", UNEVEN);
    backward("`ranges`", RANGES);
    backward(
        "`biasGradient`",
        changes(
            it ->
                it.options(Attention::biasGradient)
                    .with(AttentionInputs::bias, BF16, 1, HEADS, KEYS, KEYS)));
    backward(
        "Forward's other masks, score options, dropout and blocks",
        join(BANDS, SOFTCAP, SINKS, BY_POSITION, DROPOUT, BLOCKS));
    backward("`deterministic`", changes(option(Attention::deterministic)));
    row(
        "Pages, quantised or narrower k and v, latent inputs, `indices`, `parents` and `precision`",
        join(
            PAGED,
            each(CACHE_TYPES, Sketch::cache),
            changes(it -> it.type(FP32).cache(BF16)),
            LATENT,
            INDICES,
            TREES,
            changes(option(it -> it.precision(Precision.FP8)))),
        Finding.orRefusal(Finding::ofBackward, "backward"));
  }

  private void caches() {
    table = "Caches";
    forward(
        "Decoding over contiguous or paged keys",
        cross(DECODING, join(changes(Sketch::padded), PAGED)));
    forward(
        "Prompts and mixed batches over pages of any size",
        join(PAGED, cross(PAGED, changes(Sketch::raggedQueries, Sketch::paddedQueries))));
    forward("Decoding over int8, uint8, uint4, e4m3 and e5m2", cross(DECODING, QUANTISED));
    forward(
        "Prompts over those types, also with dropout",
        join(
            QUANTISED,
            cross(QUANTISED, changes(it -> it.type(FP16), it -> it.sizes(256, 256))),
            cross(QUANTISED, DROPOUT)));
    forward(
        "Both with head sizes over 256",
        cross(cross(WIDE, join(PAGED, QUANTISED)), join(changes(it -> it), DECODING)));
    forward(
        "An fp32 q over fp16 or bf16",
        cross(join(DECODING, PAGED), each(SIXTEEN_BITS, (it, type) -> it.type(FP32).cache(type))));
    forward("Trees of drafts, as `parents`", cross(PAGED, TREES));
    forward(
        "The same with ALiBi",
        cross(TREES, changes(it -> it.with(AttentionInputs::alibi, FP32, HEADS))));
    forward(
        "`sharedPrefix`", cross(cross(DECODING, PAGED), changes(option(Attention::sharedPrefix))));
    forward(
        "k and v of two quantised types, or a zero point for each token",
        changes(
            it -> it.cache(INT8, E4M3),
            it ->
                it.cache(UINT8)
                    .with(
                        (inputs, each) -> inputs.keyQuantization(Quantization.of(each, each)),
                        FP32,
                        SEQUENCES,
                        KEYS,
                        HEADS,
                        1)));
    prepared(
        "Append, with rotary embedding and quantisation",
        join(SIXTEEN_BITS, CACHE_TYPES),
        (on, type) -> {
          Tensor fresh = on.tensor(BF16, 1, 1, HEADS, 128);
          Tensor angles = on.tensor(FP32, KEYS, 64);
          Tensor cache = on.tensor(type, 2, 1, KEYS, HEADS, CacheFormat.elements(type, 128));
          Tensor length = on.tensor(INT32, 1);
          AppendInputs inputs =
              AppendInputs.of(fresh, fresh, cache.select(0, 0), cache.select(0, 1), length);
          if (CacheFormat.isQuantised(cache.type())) {
            Quantization scale = Quantization.of(on.tensor(FP32, 1, 1, 1, 1));
            inputs = inputs.keyQuantization(scale).valueQuantization(scale);
          }
          return Append.rotary(Rotary.halves(angles, angles)).prepare(on, inputs);
        });
  }

  private void latent() {
    table = "Latent attention";
    List<Change> tuned = join(LATENT, cross(cross(LATENT, DECODING), PAGED));
    forward("Keys of 512 or 576 and values of 512, in 16 bits, e4m3 or mla656", tuned);
    forward("The same with `indices`", cross(tuned, INDICES));
    forward(
        "The same with ALiBi, bias, masks, blocks or dropout",
        cross(LATENT, join(BY_POSITION, BLOCKS, DROPOUT)));
    forward(
        "Other sizes over 256, and other cache types",
        changes(it -> it.latent(320, 256), it -> it.latent(576, 512).cache(INT8)));
    forward("`indices` over separate keys and values", INDICES);
    row(
        "`indices` with an option that depends on position",
        cross(INDICES, join(BANDS, BY_POSITION, RANGES, BLOCKS, DROPOUT)),
        Finding.orRefusal(Finding::ofForward, "indices"));
  }

  private void selection() {
    table = "Choosing blocks";
    List<BlockSelection> both = List.of(BlockSelection.moba(64, 2), BlockSelection.shared(64, 1));
    prepared(
        "Summaries",
        both,
        (on, selection) -> {
          AttentionInputs inputs = new Sketch(on).inputs();
          return selection.prepareSummarize(on, inputs, selection.newSummaries(on, inputs));
        });
    prepared(
        "MoBA and shared selection for prompts",
        both,
        (on, selection) -> select(new Sketch(on), selection));
    prepared(
        "The same for decoding",
        both,
        (on, selection) -> select(new Sketch(on).decoding().paged(64), selection.forDecoding()));
  }

  private void precision() {
    table = "Precision";
    row(
        "`Precision.FP16`, from fp16",
        changes(it -> it.type(FP16).options(plain -> plain.precision(Precision.FP16))),
        Finding::ofPrecision);
    row(
        "`Precision.BF16`, from fp32",
        changes(it -> it.type(FP32).options(plain -> plain.precision(Precision.BF16))),
        Finding::ofPrecision);
    row(
        "`Precision.INT8` and `FP8`, where they pay",
        changes(
            option(it -> it.batchInvariant().precision(Precision.INT8)),
            option(it -> it.batchInvariant().precision(Precision.FP8))),
        Finding::ofPrecision);
    forward(
        "int8 and fp8 inputs, also with pages or blocks",
        join(IN_8_BITS, cross(IN_8_BITS, join(UNEVEN, PAGED, BLOCKS))));
    forward(
        "The same with softcap, ALiBi, bias, masks or dropout",
        cross(IN_8_BITS, join(SOFTCAP, BY_POSITION, DROPOUT)));
    prepared("`Quantizer`, from 16 bits", SIXTEEN_BITS, Features::quantize);
    prepared("`Quantizer`, from fp32", List.of(FP32), Features::quantize);
  }

  private void softmax() {
    table = "Online softmax";
    String name = "Softmax, extend and merge, also in fp32";
    List<DataType> types = List.of(FP16, BF16, FP32);
    prepared(
        name,
        types,
        (on, type) ->
            Softmax.full().prepare(on, on.tensor(type, 8, 64), softmaxResult(on, type, 64)));
    prepared(
        name,
        types,
        (on, type) ->
            Softmax.full()
                .prepareExtend(
                    on,
                    softmaxResult(on, type, 64),
                    on.tensor(type, 8, 64),
                    softmaxResult(on, type, 128)));
    prepared(
        name,
        types,
        (on, type) ->
            Softmax.prepareMerge(
                on,
                AttentionResult.of(on.tensor(type, 2, 8, 128), on.tensor(FP32, 2, 8)),
                AttentionResult.of(on.tensor(type, 8, 128))));
    prepared("The product with 16-bit values", SIXTEEN_BITS, Features::matmul);
    prepared("The product with fp32 values", List.of(FP32), Features::matmul);
  }

  private void forward(String name, List<Change> calls) {
    row(name, calls, Finding::ofForward);
  }

  private void backward(String name, List<Change> calls) {
    row(name, calls, Finding::ofBackward);
  }

  private <T> void prepared(
      String name, List<T> values, BiFunction<DeviceStream, T, PreparedCall> prepare) {
    values.forEach(value -> add(name, on -> Finding.of(prepare.apply(on, value).plan())));
  }

  private void row(String name, List<Change> calls, Function<Sketch, Finding> find) {
    calls.forEach(call -> add(name, on -> find.apply(call.apply(new Sketch(on)))));
  }

  private void add(String name, Probe probe) {
    rows.computeIfAbsent(table + ": " + name, unused -> new ArrayList<>()).add(probe);
  }

  private static PreparedCall select(Sketch call, BlockSelection selection) {
    DeviceStream on = call.stream();
    AttentionInputs inputs = call.inputs();
    return selection.prepareSelect(
        on,
        Attention.causal(),
        inputs.summaries(selection.newSummaries(on, inputs)),
        selection.newLists(on, inputs));
  }

  private static PreparedCall quantize(DeviceStream on, DataType type) {
    long[] shape = {1, KEYS, HEADS, 128};
    return Quantizer.perHead(E4M3)
        .prepare(
            on,
            QuantizerInputs.of(on.tensor(type, shape)),
            QuantizerResult.of(on.tensor(E4M3, shape), on.tensor(FP32, 1, 1, HEADS, 1)));
  }

  private static SoftmaxResult softmaxResult(DeviceStream on, DataType type, int columns) {
    return SoftmaxResult.of(on.tensor(type, 8, columns), on.tensor(FP32, 8));
  }

  private static PreparedCall matmul(DeviceStream on, DataType type) {
    return Softmax.full()
        .prepareMatmul(
            on,
            on.tensor(type, 1, HEADS, KEYS, KEYS),
            on.tensor(type, 1, KEYS, HEADS, 128),
            AttentionResult.of(on.tensor(type, 1, KEYS, HEADS, 128)));
  }

  /** A tensor of the shape, with two of its axes exchanged in memory. */
  private static Tensor swapped(DeviceStream on, DataType type, long[] shape, int a, int b) {
    long[] stored = shape.clone();
    stored[a] = shape[b];
    stored[b] = shape[a];
    return on.tensor(type, stored).transpose(a, b);
  }

  /** A tensor of the shape, which starts one element into its memory. */
  private static Tensor shifted(DeviceStream on, DataType type, long[] shape) {
    long elements = Arrays.stream(shape).reduce(1, Math::multiplyExact);
    return on.tensor(type, elements + 1).slice(0, 1, elements + 1).reshape(shape);
  }

  private static List<Change> changes(Change... changes) {
    return List.of(changes);
  }

  private static Change option(UnaryOperator<Attention> option) {
    return it -> it.options(option);
  }

  private static <T> List<Change> each(List<T> values, BiFunction<Sketch, T, Sketch> change) {
    return values.stream().<Change>map(value -> it -> change.apply(it, value)).toList();
  }

  /** Each of the first changes, followed by each of the second. */
  private static List<Change> cross(List<Change> first, List<Change> second) {
    return first.stream()
        .flatMap(one -> each(second, (it, other) -> other.apply(one.apply(it))).stream())
        .toList();
  }

  @SafeVarargs
  private static <T> List<T> join(List<T>... lists) {
    List<T> all = new ArrayList<>();
    for (List<T> list : lists) {
      all.addAll(list);
    }
    return all;
  }
}
