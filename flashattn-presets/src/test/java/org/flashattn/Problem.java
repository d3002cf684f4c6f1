package org.flashattn;

import static org.flashattn.Arrangement.PACKED;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import org.flashattn.testkit.DropoutMask;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Window;

/** The description of one attention call, without its data. Each setter returns this object. */
final class Problem {
  /** A choice of query rows. */
  interface RowChoice {
    boolean contain(int query, int head);
  }

  /** Each has tuned GPU kernels of its own. See {@link #size}. */
  static final List<Integer> BUILT_SIZES = List.of(32, 64, 128, 192, 256);

  final Side queries;
  final Side keys;
  DataType type = DataType.BF16;
  int queryHeads = 2;
  int keyHeads = 2;
  int headSize = 64;
  int valueSize = 64;
  boolean causal;
  Double scale;
  Long diagonal;
  Long left;
  Long right;
  Double softcap;
  Integer chunk;
  boolean alibi;
  Table bias;
  Table mask;
  Blocks blocks;
  Rule rule;
  DropoutMask dropout;
  Indices indices;

  /** Whether the values are the keys' first channels. */
  boolean isLatent;

  /** That of q's channels after those, as a tensor of their own; null if q is whole. */
  Arrangement rotaryQueries;

  /** Repeated over the heads; or null. */
  float[] sinks;

  /** Null for q's type. */
  CacheFormat keyFormat;

  CacheFormat valueFormat;

  /** Null unless q has 8 bits. {@link #type} is then the output's. */
  EightBit eightBit;

  Precision precision = Precision.EXACT;

  /** A tighter bound than the usual on each row of an inexact kernel; or null. */
  Double rowError;

  boolean batchInvariant;
  boolean hasLse = true;
  boolean hasStatistics;

  /** That of the probabilities; null if they are not asked for. */
  Arrangement probabilities;

  boolean hasBackward;
  boolean hasLseGradient;
  boolean deterministic;
  boolean mustBeTuned;

  /** Those of q, k, v, and the two outputs. */
  List<Arrangement> arrangements = List.of(PACKED, PACKED, PACKED, PACKED);

  /** Those of the result's gradient, dq, dk and dv. */
  List<Arrangement> gradientArrangements = arrangements;

  /** Rows that are compared with the reference even if others are only sampled. */
  RowChoice watched = (query, head) -> false;

  /** Only one row in so many is compared with the reference, even of a last query. */
  int thinning = 1;

  /** A sequence that is all NaN, and whose results are ignored; or -1. */
  int spoiled = -1;

  final List<Consumer<Workload>> edits = new ArrayList<>();
  private final List<String> notes = new ArrayList<>();

  Problem(Side queries, Side keys) {
    this.queries = queries;
    this.keys = keys;
  }

  static Problem dense(int batch, int queries, int keys) {
    return new Problem(Side.dense(batch, queries), Side.dense(batch, keys));
  }

  /** Causal attention by the same number of queries for each sequence of a cache. */
  static Problem decoding(int queries, Side keys) {
    return new Problem(Side.dense(keys.lengths().length, queries), keys).causal();
  }

  Problem type(DataType type) {
    this.type = type;
    return this;
  }

  Problem heads(int queryHeads, int keyHeads) {
    this.queryHeads = queryHeads;
    this.keyHeads = keyHeads;
    return this;
  }

  Problem sizes(int headSize, int valueSize) {
    this.headSize = headSize;
    this.valueSize = valueSize;
    return this;
  }

  /** Sets both sizes alike, except that 192 stands for 192/128. */
  Problem size(int headSize) {
    return sizes(headSize, headSize == 192 ? 128 : headSize);
  }

  Problem latent(int headSize, int valueSize) {
    isLatent = true;
    return sizes(headSize, valueSize);
  }

  Problem rotaryQueries(Arrangement arrangement) {
    rotaryQueries = arrangement;
    return note("q_rotary " + arrangement);
  }

  Problem indices(Indices indices) {
    this.indices = indices;
    return note(indices.toString());
  }

  Problem causal(boolean causal) {
    this.causal = causal;
    return this;
  }

  Problem causal() {
    return causal(true);
  }

  Problem scale(double scale) {
    this.scale = scale;
    return this;
  }

  Problem diagonal(long diagonal) {
    this.diagonal = diagonal;
    return this;
  }

  Problem left(long left) {
    this.left = left;
    return this;
  }

  Problem right(long right) {
    this.right = right;
    return this;
  }

  Problem softcap(double softcap) {
    this.softcap = softcap;
    return this;
  }

  Problem alibi() {
    alibi = true;
    return note("alibi");
  }

  Problem sinks(float... sinks) {
    this.sinks = sinks;
    return note("sinks " + Arrays.toString(sinks));
  }

  Problem chunk(int chunk) {
    this.chunk = chunk;
    return this;
  }

  Problem bias(Table bias) {
    this.bias = bias;
    return note("bias " + bias);
  }

  Problem mask(Table mask) {
    this.mask = mask;
    return note("mask " + mask);
  }

  Problem blocks(Blocks blocks) {
    this.blocks = blocks;
    return note(blocks.toString());
  }

  /** Summarises and selects first, and attends causally to the blocks that were chosen. */
  Problem selecting(Rule rule) {
    this.rule = rule;
    return causal().note(rule.toString());
  }

  Problem dropout(double share, long seed, long offset) {
    dropout = new DropoutMask(share, seed, offset);
    return this;
  }

  /** With a seed and an offset that fill both of their words. */
  Problem dropout(double share) {
    return dropout(share, 0x9876_5432_10FE_DCBAL, 0x1_8000_0003L);
  }

  /** Every option that changes the scores. A GPU's decoding kernel takes these, but no dropout. */
  Problem scoreOptions() {
    return softcap(5).alibi().sinks(1, -2).bias(Table.NOISE).mask(Table.HOLES);
  }

  Problem featured() {
    return scoreOptions().dropout(0.2);
  }

  Problem statistics() {
    hasStatistics = true;
    return note("statistics");
  }

  Problem probabilities(Arrangement arrangement) {
    probabilities = arrangement;
    return note("probs " + arrangement);
  }

  /** Checks the gradients too. */
  Problem backward() {
    hasBackward = true;
    return note("backward");
  }

  Problem lseGradient() {
    hasLseGradient = true;
    return note("d_lse");
  }

  Problem deterministic() {
    deterministic = true;
    return this;
  }

  Problem batchInvariant() {
    batchInvariant = true;
    return this;
  }

  /** Quantises the keys and the values. Null leaves one in q's type. */
  Problem cache(CacheFormat keys, CacheFormat values) {
    keyFormat = keys;
    valueFormat = values;
    return note(Objects.equals(keys, values) ? "cache " + keys : "k " + keys + ", v " + values);
  }

  Problem cache(CacheFormat both) {
    return cache(both, both);
  }

  Problem cache(DataType type, CacheFormat.Per scales) {
    return cache(CacheFormat.of(type, scales));
  }

  Problem eightBit(EightBit format) {
    eightBit = format;
    return note(format.toString());
  }

  Problem precision(Precision precision) {
    this.precision = precision;
    return this;
  }

  Problem rowError(double relative) {
    rowError = relative;
    return this;
  }

  Problem withoutLse() {
    hasLse = false;
    return note("no lse");
  }

  /** Fails if the call takes a general kernel, since a tuned one is what it means to test. */
  Problem tuned() {
    mustBeTuned = true;
    return this;
  }

  Problem arranged(Arrangement q, Arrangement k, Arrangement v, Arrangement outputs) {
    arrangements = List.of(q, k, v, outputs);
    return note("q, k, v, out " + arrangements);
  }

  Problem gradientsArranged(Arrangement result, Arrangement dq, Arrangement dk, Arrangement dv) {
    gradientArrangements = List.of(result, dq, dk, dv);
    return note("d_out, dq, dk, dv " + gradientArrangements);
  }

  Problem spoil(int sequence) {
    spoiled = sequence;
    return note("NaN in sequence " + sequence);
  }

  Problem watch(RowChoice rows) {
    watched = rows;
    return this;
  }

  Problem thinning(int rows) {
    thinning = rows;
    return this;
  }

  /** Changes the random data, before it is rounded to the type. */
  Problem edit(String what, Consumer<Workload> edit) {
    edits.add(edit);
    return note(what);
  }

  Problem note(String note) {
    notes.add(note);
    return this;
  }

  int batch() {
    return queries.lengths().length;
  }

  boolean isQuantised() {
    return keyFormat != null || valueFormat != null;
  }

  /** The position of a sequence's first query. */
  long diagonalOf(int sequence) {
    if (diagonal != null) {
      return diagonal;
    }
    boolean isRightPadded =
        queries.form() == Side.Form.DENSE && keys.isPadded() && queries.tokens() == keys.tokens();
    return isRightPadded ? 0 : keys.lengths()[sequence] - queries.lengths()[sequence];
  }

  Window window() {
    long after = right == null ? Window.UNLIMITED : right;
    return new Window(
        left == null ? Window.UNLIMITED : left,
        causal ? Math.min(after, 0) : after,
        chunk == null ? 0 : chunk);
  }

  /** The keys that a query's position lets it see. */
  KeyRange keysSeenBy(int sequence, int query) {
    return window().keysSeenFrom(query + diagonalOf(sequence), keys.lengths()[sequence]);
  }

  int keyHeadOf(int head) {
    return head / (queryHeads / keyHeads);
  }

  float slope(int head) {
    return alibi ? (float) Math.pow(2, -8.0 * (head + 1) / queryHeads) : 0;
  }

  float sink(int head) {
    return sinks == null ? Float.NEGATIVE_INFINITY : sinks[head % sinks.length];
  }

  double effectiveScale() {
    return scale == null ? 1 / Math.sqrt(headSize) : scale;
  }

  Attention attention() {
    Attention attention = causal ? Attention.causal() : Attention.full();
    attention = scale == null ? attention : attention.scale(scale);
    attention = diagonal == null ? attention : attention.diagonal(diagonal);
    attention = left == null ? attention : attention.windowLeft(left);
    attention = softcap == null ? attention : attention.softcap(softcap);
    attention = chunk == null ? attention : attention.chunk(chunk);
    attention = blocks == null ? attention : attention.blocks(blocks.queries(), blocks.keys());
    attention = rule == null ? attention : attention.blocks(rule.queries(), rule.block);
    if (dropout != null) {
      attention = attention.dropout(dropout.share(), dropout.seed(), dropout.offset());
    }
    if (eightBit != null && eightBit.block() > 0) {
      attention = attention.scaleBlock(eightBit.block());
    }
    attention = attention.precision(precision);
    attention = deterministic ? attention.deterministic() : attention;
    attention = batchInvariant ? attention.batchInvariant() : attention;
    return right == null ? attention : attention.windowRight(right);
  }

  @Override
  public String toString() {
    return "%s, q %s, k %s, heads %s/%s, size %s/%s%s, %s%s"
        .formatted(
            type,
            queries,
            keys,
            queryHeads,
            keyHeads,
            headSize,
            valueSize,
            isLatent ? " latent" : "",
            attention(),
            notes.isEmpty() ? "" : ", " + String.join(", ", notes));
  }
}
