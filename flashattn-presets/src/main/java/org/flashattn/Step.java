package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.flashattn.CacheLayers.Place;
import org.flashattn.CacheLayers.Stack;

/** The work of a {@link KvCache.Batch}: one step at a time. The stream's lock guards it. */
final class Step {
  private final DeviceStream stream;
  private final CacheLayers layers;
  private final PagePools pools;
  private final StepLimits limits;
  private final Allocations allocations;
  private final StepTensors tensors;
  private final List<Eraser> erasers = new ArrayList<>();

  // The sequences by row, with null for one that has left, and the rows of the others.
  private SequenceState[] members = new SequenceState[0];
  private Map<SequenceState, Integer> rows = new HashMap<>();

  // The layers whose append has been queued in this step, and how many others have one.
  private final boolean[] appended;
  private int awaited;

  Step(DeviceStream stream, CacheLayers layers, StepLimits limits, Allocations allocations) {
    this.stream = stream;
    this.layers = layers;
    this.limits = limits;
    this.allocations = allocations;
    pools = layers.pools();
    appended = new boolean[layers.count()];
    int width = pools.get(0).pagesFor(limits.maxLength());
    tensors = new StepTensors(allocations, limits.maxSequences(), width, pools.size());
    for (Stack stack : layers.stacks()) {
      erasers.add(
          new Eraser(
              stream,
              allocations,
              stack.contents(),
              (zeros, pages) -> tensors.appendInputs(stack.pool(), zeros, pages)));
    }
  }

  StepTensors tensors() {
    return tensors;
  }

  /** {@code steps} are all of the cache's, whose calls may read pages that this gives back. */
  void extend(List<SequenceState> sequences, int[] tokens, Iterable<Step> steps) {
    Map<SequenceState, Integer> admitted = limits.admit(sequences, tokens);
    pools.requireRoom(sequences, tokens);
    // The last thing that can be refused, as it is during capture.
    tensors.uploadCounts(sequences, tokens);
    rows = Map.of();
    for (SequenceState sequence : sequences) {
      if (pools.hasPagesBehind(sequence)) {
        steps.forEach(step -> step.dismiss(sequence));
      }
    }
    rows = admitted;
    members = sequences.toArray(SequenceState[]::new);
    Arrays.fill(appended, false);
    awaited = layers.stacks().stream().mapToInt(stack -> stack.layers().size()).sum();
    pools.indices().forEach(pool -> grow(pool, SequenceState.chainsIn(pool, sequences), tokens));
  }

  private void grow(int pool, List<Chain> chains, int[] tokens) {
    List<PagePool.Copy> copies = pools.get(pool).grow(chains, tokens);
    tensors.uploadPages(pool, chains);
    for (int i = 0; i < erasers.size(); i++) {
      Stack stack = layers.stacks().get(i);
      if (stack.pool() == pool) {
        copies.forEach(stack.contents()::copy);
        erasers.get(i).erase(chains, tokens);
      }
    }
  }

  /** Comes before a sequence shares or gives up pages that this step's calls could still touch. */
  void dismiss(SequenceState sequence) {
    Integer row = rows.get(sequence);
    if (row != null) {
      tensors.revoke(row);
      rows.remove(sequence);
      members[row] = null;
    }
  }

  /** A sequence in the step shares none of the pages of its new tokens, so they can be written. */
  void accept(SequenceState sequence, int[] path, Iterable<Step> steps) {
    Integer row = rows.get(sequence);
    if (row == null || tensors.lengthAfter(row) != sequence.length()) {
      throw new IllegalArgumentException(
          "sequence is not in the batch's step, or has grown since; expected one whose last step this is");
    }
    int before = tensors.lengthBefore(row);
    DraftPath accepted = new DraftPath(before, sequence.length() - before, path);
    boolean whole = sequence.appended == sequence.length();
    steps.forEach(step -> step.dismiss(sequence));
    for (Stack stack : layers.stacks()) {
      accepted.move(stream, stack.contents(), sequence.chains.get(stack.pool()));
      if (accepted.changesBlockOf(stack.contents().summaries())) {
        Tensor lengths = tensors.uploadSpare(before, accepted.end());
        stack.contents().summarize(stream, tensors.tableRow(stack.pool(), row), lengths);
      }
    }
    pools.truncate(sequence, accepted.end());
    sequence.appended = Math.min(sequence.appended, whole ? accepted.end() : before);
  }

  /** Allocates nothing, as a prepared append may call it. */
  void markAppended() {
    for (int row = 0; row < members.length; row++) {
      SequenceState sequence = members[row];
      if (sequence != null && sequence.appended == tensors.lengthBefore(row)) {
        sequence.appended = tensors.lengthAfter(row);
      }
    }
  }

  private void markAppended(int layer) {
    if (!appended[layer]) {
      appended[layer] = true;
      if (--awaited == 0) {
        markAppended();
      }
    }
  }

  /** A latent cache has no new values. */
  AppendInputs appendInputs(int layer, Tensor newKeys, Tensor newValues, boolean latent) {
    Place place = layers.place(layer);
    if (place.owner() != layer) {
      throw new IllegalArgumentException(
          "layer %s reads layer %s; expected one that stores keys".formatted(layer, place.owner()));
    }
    if (place.stack().shape().latent() != latent) {
      throw new IllegalStateException(
          latent
              ? "the cache is not latent; expected newValues too"
              : "the cache is latent; expected no newValues");
    }
    requireRows("newKeys", newKeys);
    if (!latent) {
      requireRows("newValues", newValues);
    }
    return tensors
        .appendInputs(place, newKeys, newValues)
        .with(new AppendInputs.Receipt(stream, () -> markAppended(layer)));
  }

  AttentionInputs attentionInputs(int layer, Tensor q) {
    Place place = layers.place(layer);
    requireRows("q", q);
    return tensors.attentionInputs(place, q, members.length);
  }

  RotaryInputs rotaryInputs(Tensor q) {
    requireRows("q", q);
    return tensors.rotaryInputs(q, limits.maxLength());
  }

  void close() {
    allocations.close();
    erasers.forEach(Eraser::close);
  }

  private void requireRows(String name, Tensor tensor) {
    long[] shape = requireNonNull(tensor, name + " is null").shape();
    int tokens = rows.isEmpty() ? 0 : tensors.tokens();
    // The call itself refuses any other rank.
    if (shape.length == 3 && shape[0] < tokens) {
      throw new IllegalArgumentException(
          "%s has %s rows; expected at least the step's %s tokens"
              .formatted(name, shape[0], tokens));
    }
  }
}
