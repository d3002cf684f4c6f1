package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntToDoubleFunction;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;

/** A problem's seeded inputs, packed and exact in its type. What no sequence owns is NaN. */
final class Workload {
  /** Changes the channels of one token's one head, which start at {@code data[at]}. */
  interface RowEdit {
    void apply(float[] data, int at, int token, int head);
  }

  final Problem problem;
  final Input q;
  final Input k;

  /** The keys again if the problem is latent. */
  final Input v;

  /** Each null unless the problem has it. */
  final Input dOut;

  final Input dLse;
  final TableData mask;
  final TableData bias;
  final IndexData indices;

  /** Null if all are kept. See {@link #keep}. */
  BlockData blocks;

  /** Null unless the keys are paged. */
  final Paging paging;

  private ExpectedRows reference;
  private ExpectedGradients gradients;

  Workload(Problem problem) {
    this.problem = problem;
    SplittableRandom random = new SplittableRandom(problem.toString().hashCode());
    paging = problem.keys.pageSize() > 0 ? new Paging(problem) : null;
    q = new Input(problem.queries, null, problem.queryHeads, problem.headSize, random);
    k = new Input(problem.keys, paging, problem.keyHeads, problem.headSize, random);
    v =
        problem.isLatent
            ? k
            : new Input(problem.keys, paging, problem.keyHeads, problem.valueSize, random);
    dOut = problem.hasBackward ? likeQueries(problem.valueSize, random) : null;
    dLse = problem.hasLseGradient ? likeQueries(1, random) : null;
    mask = TableData.mask(problem, random);
    bias = TableData.bias(problem, mask, random);
    blocks = problem.blocks == null ? null : new BlockData(problem, random);
    indices = problem.indices == null ? null : new IndexData(problem, random);
    problem.edits.forEach(edit -> edit.accept(this));
    if (indices != null) {
      List.of(k, v).forEach(indices::spoilUnlisted);
    }
    q.finish(problem, problem.arrangements.get(0), null, random);
    k.finish(problem, problem.arrangements.get(1), problem.keyFormat, random);
    if (!problem.isLatent) {
      v.finish(problem, problem.arrangements.get(2), problem.valueFormat, random);
    }
    for (int which = 0; problem.eightBit != null && which < 3; which++) {
      Input input = List.of(q, k, v).get(which);
      input.codes = new EightBitCodes(problem.eightBit, which, input, random);
    }
    for (Input gradient : new Input[] {dOut, dLse}) {
      if (gradient != null) {
        gradient.finish(problem, problem.gradientArrangements.get(0), null, random);
      }
    }
  }

  /** Takes a selection's choice, which near a tie may differ from one target to the next. */
  synchronized void keep(BlockData chosen) {
    if (blocks == null || !blocks.keepsTheSameAs(chosen)) {
      blocks = chosen;
      reference = null;
      gradients = null;
    }
  }

  /** The share of the keys that blocks or indices leave. */
  double density() {
    if (indices != null) {
      return indices.density();
    }
    return blocks == null ? 1 : blocks.density();
  }

  /** One query's one head, by the fp64 reference. */
  AttentionRow attend(int sequence, int query, int head) {
    Query row =
        new Query(
                q.rows(sequence, head).get(query),
                k.rows(sequence, problem.keyHeadOf(head)),
                problem.keysSeenBy(sequence, query))
            .scale(problem.effectiveScale())
            .softcap(problem.softcap == null ? 0 : problem.softcap)
            .alibi(problem.slope(head), query + problem.diagonalOf(sequence))
            .sink(problem.sink(head));
    if (mask != null) {
      row.mask(key -> mask.shows(sequence, head, query, key));
    }
    if (blocks != null) {
      BitSet kept = blocks.keptBy(sequence, head, query);
      row.mask(key -> kept.get(blocks.blockOf(key)));
    }
    IntToDoubleFunction term = key -> bias == null ? 0 : bias.at(sequence, head, query, key);
    row.bias(term);
    if (indices != null) {
      // This weighs a key as often as it is listed. It is right for all but the row statistics.
      int[] counts = indices.counts(sequence, query);
      row.mask(key -> counts[key] > 0).bias(key -> term.applyAsDouble(key) + Math.log(counts[key]));
    }
    if (problem.dropout != null) {
      row.dropout(problem.dropout, sequence, head, query);
    }
    return row.attend();
  }

  /** The values that a query head reads. */
  Rows values(int sequence, int head) {
    int keyHead = problem.keyHeadOf(head);
    return Rows.of(v.data, problem.valueSize, key -> v.at(sequence, key, keyHead));
  }

  synchronized ExpectedRows reference() {
    if (reference == null) {
      reference = new ExpectedRows(this);
    }
    return reference;
  }

  synchronized ExpectedGradients gradients() {
    if (gradients == null) {
      gradients = new ExpectedGradients(this);
    }
    return gradients;
  }

  /** Views of q's shape that interleave in each token. They hold q, k, v and then copies of q. */
  List<Tensor> sideBySide(Tensor memory, int count, long batchStride, long tokenStride) {
    long[] strides = {batchStride, tokenStride, q.channels, 1};
    List<Tensor> views = new ArrayList<>();
    for (int slot = 0; slot < count; slot++) {
      Tensor rest = memory.slice(0, (long) slot * q.heads * q.channels, memory.elements());
      views.add(rest.strided(q.shape, strides).copyFrom((slot == 1 ? k : slot == 2 ? v : q).data));
    }
    return views;
  }

  private Input likeQueries(int channels, SplittableRandom random) {
    return new Input(problem.queries, null, problem.queryHeads, channels, random);
  }

  /** One of q, k, v and the result's gradients. */
  static final class Input {
    final long[] shape;
    final int[] starts;
    final int[] lengths;
    final int heads;
    final int channels;
    final float[] data;

    /** Null unless the input is quantised. */
    Quantised quantised;

    /** Null unless q has 8 bits. */
    EightBitCodes codes;

    private final Paging paging;

    Input(Side side, Paging paging, int heads, int channels, SplittableRandom random) {
      this.paging = paging;
      this.heads = heads;
      this.channels = channels;
      lengths = side.lengths();
      starts = side.starts();
      shape =
          paging == null
              ? side.shape(heads, channels)
              : new long[] {paging.pages, side.pageSize(), heads, channels};
      data = new float[Math.toIntExact(shape[0] * shape[1] * heads * channels)];
      Arrays.fill(data, Float.NaN);
      edit(
          (values, at, token, head) -> {
            for (int c = 0; c < channels; c++) {
              values[at + c] = (float) random.nextGaussian();
            }
          });
    }

    /** Where a row's first channel is. */
    int at(int sequence, int token, int head) {
      int slot = paging == null ? starts[sequence] + token : paging.slot(sequence, token);
      return (slot * heads + head) * channels;
    }

    Rows rows(int sequence, int head) {
      return Rows.of(data, channels, token -> at(sequence, token, head));
    }

    void edit(RowEdit edit) {
      for (int b = 0; b < lengths.length; b++) {
        for (int token = 0; token < lengths[b]; token++) {
          for (int head = 0; head < heads; head++) {
            edit.apply(data, at(b, token, head), token, head);
          }
        }
      }
    }

    /** Some channels of every row, packed. */
    float[] channels(int first, int count) {
      float[] part = new float[data.length / channels * count];
      for (int row = 0; row < data.length / channels; row++) {
        System.arraycopy(data, row * channels + first, part, row * count, count);
      }
      return part;
    }

    void fill(float value) {
      edit((values, at, token, head) -> Arrays.fill(values, at, at + channels, value));
    }

    void multiply(float factor) {
      for (int i = 0; i < data.length; i++) {
        data[i] *= factor;
      }
    }

    private int longestSequence() {
      int longest = 0;
      for (int b = 1; b < lengths.length; b++) {
        longest = lengths[b] > lengths[longest] ? b : longest;
      }
      return longest;
    }

    private void finish(
        Problem problem, Arrangement arrangement, CacheFormat format, SplittableRandom random) {
      if (arrangement == Arrangement.BROADCAST) {
        int longest = longestSequence();
        edit((x, at, token, head) -> System.arraycopy(x, at(longest, token, 0), x, at, channels));
      }
      if (arrangement == Arrangement.ONE_ELEMENT) {
        Arrays.fill(data, 0.75f);
      }
      int spoiled = problem.spoiled;
      for (int token = 0; spoiled >= 0 && token < lengths[spoiled]; token++) {
        Arrays.fill(data, at(spoiled, token, 0), at(spoiled, token, heads), Float.NaN);
      }
      if (format == null) {
        round(problem.type);
      } else {
        quantised = new Quantised(format, shape, data, random);
      }
    }

    void round(DataType type) {
      for (int i = 0; i < data.length; i++) {
        data[i] = Numbers.round(data[i], type);
      }
    }
  }
}
