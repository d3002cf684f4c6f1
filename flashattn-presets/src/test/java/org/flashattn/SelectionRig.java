package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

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
    placedLists = new Placed(stream, DataType.INT32, shapeOfLists(inputs), rule.arrangement);
    lists = placedLists.view(false);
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
    BlockData chosen =
        BlockData.of(problem, Blocks.lists(rule.queries(), rule.block), lists.shape(), entries);
    // A GPU may round the summaries to 16 bits.
    double roundoff = stream.device().isCpu() ? 0 : Numbers.roundoff(problem.type);
    new SelectionReference(workload, rule, reference, roundoff)
        .verify(chosen, lists.shape(), toString());
    workload.keep(chosen);
  }

  @Override
  public String toString() {
    return problem + " on " + stream.device() + " by " + select.plan();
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
      shape[3] *= problem.queryHeads;
    }
    assertThat(shape[1]).as("the lists' heads of %s", problem).isEqualTo(rule.listHeads(problem));
    return shape;
  }
}
