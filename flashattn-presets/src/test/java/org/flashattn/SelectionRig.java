package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.Arrays;

/** The calls that summarise and select for a rig, with guarded and poisoned outputs. */
final class SelectionRig {
  final BlockSelection selection;
  final Tensor summaries;
  final Tensor lists;
  final PreparedCall summarize;
  final PreparedCall select;

  private final Workload workload;
  private final Problem problem;
  private final Rule rule;
  private final DeviceStream stream;
  private final SummaryReference reference;
  private final Placed placedSummaries;
  private final Placed placedLists;

  SelectionRig(DeviceStream stream, Workload workload, AttentionInputs inputs) {
    this.stream = stream;
    this.workload = workload;
    problem = workload.problem;
    rule = problem.rule;
    reference = new SummaryReference(workload, rule.block, rule.isLearned);
    selection =
        rule.isLearned ? rule.selection(problem).weights(weights()) : rule.selection(problem);
    placedSummaries = new Placed(stream, DataType.FP32, reference.shape, rule.arrangement);
    summaries = placedSummaries.view(problem.keys.isRagged());
    assertThat(selection.newSummaries(stream, inputs).shape()).isEqualTo(summaries.shape());
    long[] shape = shapeOfLists(inputs);
    boolean packed = shape.length == 3;
    shape = packed ? new long[] {1, shape[0], shape[1], shape[2]} : shape;
    placedLists = new Placed(stream, DataType.INT32, shape, rule.arrangement);
    lists = placedLists.view(packed);
    poison();
    summarize = selection.prepareSummarize(stream, inputs, summaries);
    select =
        selection.prepareSelect(stream, problem.attention(), inputs.summaries(summaries), lists);
  }

  void poison() {
    placedSummaries.poison();
    placedLists.poison();
  }

  void run() {
    summarize.run();
    select.run();
  }

  /** Checks both outputs, and gives the workload the blocks that were chosen. */
  void verify() {
    verifySummaries();
    verifyLists();
  }

  void verifySummaries(int... oldLengths) {
    reference.verify(placedSummaries.read(this + ": summaries"), oldLengths, toString());
  }

  void verifyLists() {
    int[] entries = Numbers.toInts(placedLists.read(this + ": lists"));
    long[] shape = lists.shape();
    if (shape.length == 3) {
      int longest = Arrays.stream(problem.queries.lengths()).max().orElse(0);
      shape = new long[] {problem.batch(), shape[1], rowsFor(longest), shape[2]};
      entries = padded(entries, shape);
    }
    BlockData chosen =
        BlockData.of(problem, Blocks.lists(rule.queries(), rule.block), shape, entries);
    // A GPU may round the summaries to 16 bits.
    double roundoff = stream.device().isCpu() ? 0 : Numbers.roundoff(problem.type);
    new SelectionReference(workload, rule, reference, roundoff).verify(chosen, shape, toString());
    workload.keep(chosen);
  }

  @Override
  public String toString() {
    return problem + " on " + stream.device() + " by " + select.plan();
  }

  /** Lays packed lists out in a shape of rank 4. The rows of no query must be empty. */
  private int[] padded(int[] packed, long[] shape) {
    int heads = (int) shape[1];
    int width = (int) shape[3];
    int[] padded = new int[(int) (shape[0] * heads * shape[2] * width)];
    Arrays.fill(padded, -1);
    for (int b = 0; b < problem.batch(); b++) {
      int first = workload.q.starts[b] / rule.queries() + (rule.queries() > 1 ? b : 0);
      for (int n = 0; n < rowsFor(problem.queries.lengths()[b]) * heads; n++) {
        int from = (first * heads + n) * width;
        int to = (int) ((b * heads + n % heads) * shape[2] + n / heads) * width;
        System.arraycopy(packed, from, padded, to, width);
        Arrays.fill(packed, from, from + width, -1);
      }
    }
    assertThat(Arrays.stream(packed).filter(entry -> entry != -1)).as("%s", this).isEmpty();
    return padded;
  }

  private int rowsFor(int queries) {
    return (queries + rule.queries() - 1) / rule.queries();
  }

  private Tensor weights() {
    long[] shape = {1, problem.keyHeads, rule.block, problem.headSize};
    return RowOutputs.input(stream, DataType.FP32, shape, rule.arrangement, reference.weights)
        .select(0, 0);
  }

  private long[] shapeOfLists(AttentionInputs inputs) {
    long[] shape = selection.newLists(stream, inputs).shape();
    if (rule.heads != null) {
      shape[1] = rule.listHeads(problem);
      shape[shape.length - 1] *= problem.queryHeads;
    }
    assertThat(shape[1]).as("the lists' heads of %s", problem).isEqualTo(rule.listHeads(problem));
    return shape;
  }
}
