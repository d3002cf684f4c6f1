package org.flashattn;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.CacheLayers.Place;

/** A batch's offsets, lengths and page tables, at fixed addresses on the device. */
final class StepTensors {
  /** CUDA queues an upload of up to 64 KiB without waiting for earlier work. */
  private static final int UPLOAD_ENTRIES = 1 << 14;

  private final int rows;
  // The offsets, the lengths before the step and those after it, which one upload sets.
  private int[] counts;
  private final Tensor deviceCounts;
  private final Tensor offsets;
  private final Tensor lengthsBefore;
  private final Tensor lengthsAfter;
  private final Tensor spare;
  // By pool.
  private final List<Tensor> tables = new ArrayList<>();
  private final List<TableMirror> mirrors = new ArrayList<>();

  /** Starts with every row empty. */
  StepTensors(Allocations allocations, int rows, int width, int pools) {
    this.rows = rows;
    counts = new int[3 * rows + 1];
    deviceCounts = allocations.tensor(DataType.INT32, counts.length).copyFrom(counts);
    offsets = deviceCounts.slice(0, 0, before(0));
    lengthsBefore = deviceCounts.slice(0, before(0), after(0));
    lengthsAfter = deviceCounts.slice(0, after(0), counts.length);
    spare = allocations.tensor(DataType.INT32, 2);
    for (int pool = 0; pool < pools; pool++) {
      tables.add(allocations.tensor(DataType.INT32, rows, width));
      mirrors.add(new TableMirror(rows, width));
    }
  }

  /** A latent cache has no new values. */
  AppendInputs appendInputs(Place place, Tensor newKeys, Tensor newValues) {
    CacheContents cache = place.stack().contents();
    AppendInputs inputs = cache.appendInputs(place.index(), newKeys, newValues, lengthsBefore);
    return inStep(place.stack().pool(), inputs)
        .with(cache.summaries().of(place.index()), lengthsAfter);
  }

  /** For any tensor that has a pool's pages. */
  AppendInputs appendInputs(int pool, Tensor newKeys, Tensor pages) {
    return inStep(pool, AppendInputs.latent(newKeys, pages, lengthsBefore));
  }

  private AppendInputs inStep(int pool, AppendInputs inputs) {
    return inputs.queryOffsets(offsets).pageTable(tables.get(pool));
  }

  /** The step has so many sequences. */
  AttentionInputs attentionInputs(Place place, Tensor q, int sequences) {
    return place
        .stack()
        .contents()
        .attentionInputs(place.index(), q)
        .queryOffsets(offsets)
        .keyLengths(lengthsAfter)
        .pageTable(tables.get(place.stack().pool()))
        .sharingPages(mirrors.get(place.stack().pool()).sharesFirstPage(sequences))
        .keptBehind(place.stack().shape().windowLeft());
  }

  RotaryInputs rotaryInputs(Tensor q, int maxLength) {
    return new RotaryInputs(q, offsets, lengthsBefore, maxLength);
  }

  Tensor tableRow(int pool, int row) {
    return table(pool).slice(0, row, row + 1L);
  }

  // The host keeps a copy of these three, which a caller's write would put out of date.

  Tensor table(int pool) {
    return tables.get(pool).readOnly();
  }

  Tensor offsets() {
    return offsets.readOnly();
  }

  Tensor lengths() {
    return lengthsAfter.readOnly();
  }

  /** Describes a step for sequences that have yet to grow by their tokens. Other rows are empty. */
  void uploadCounts(List<SequenceState> sequences, int[] tokens) {
    int[] next = new int[counts.length];
    for (int row = 0; row < rows; row++) {
      int length = row < tokens.length ? sequences.get(row).length() : 0;
      int added = row < tokens.length ? tokens[row] : 0;
      next[row + 1] = next[row] + added;
      next[before(row)] = length;
      next[after(row)] = length + added;
    }
    upload(deviceCounts, next, 0, next.length);
    counts = next;
  }

  void uploadPages(int pool, List<Chain> chains) {
    Tensor flat = tables.get(pool).reshape(tables.get(pool).elements());
    mirrors.get(pool).update(chains, (entries, from, to) -> upload(flat, entries, from, to));
  }

  /** Returns two numbers on the device, for the calls that are queued before the next two. */
  Tensor uploadSpare(int first, int second) {
    upload(spare, new int[] {first, second}, 0, 2);
    return spare;
  }

  int lengthBefore(int row) {
    return counts[before(row)];
  }

  int lengthAfter(int row) {
    return counts[after(row)];
  }

  /** Returns the step's new tokens, over all rows. */
  int tokens() {
    return counts[rows];
  }

  /** Gives a row a length that kernels refuse, so that they skip its pages and report it. */
  void revoke(int row) {
    for (int at : new int[] {before(row), after(row)}) {
      upload(deviceCounts.slice(0, at, at + 1), new int[] {-1}, 0, 1);
    }
  }

  private int before(int row) {
    return rows + 1 + row;
  }

  private int after(int row) {
    return 2 * rows + 1 + row;
  }

  private static void upload(Tensor target, int[] values, int from, int to) {
    for (long start = from; start < to; start += UPLOAD_ENTRIES) {
      int count = (int) Math.min(UPLOAD_ENTRIES, to - start);
      target.slice(0, start, start + count).copyFrom(values, (int) start, count);
    }
  }
}
