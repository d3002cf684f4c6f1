package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.util.Arrays;
import java.util.Optional;
import java.util.stream.IntStream;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/** The tensors of a file that say how long its sequences are. */
record Sequences(
    Optional<Input> queryOffsets,
    Optional<Input> keyOffsets,
    Optional<Input> queryLengths,
    Optional<Input> keyLengths,
    Optional<Input> pageTable) {
  /**
   * Returns [B, Hq, longest Sq, longest Sk] for inputs whose shapes are valid. A bad length counts
   * for no more than the tensors hold, and is left for the kernels to report.
   */
  long[] shapeOfScores(DeviceStream stream, Tensor q, Tensor k) throws IOException {
    long batch = q.size(0);
    long queries = q.size(-3);
    long keys = k.size(-3) * pageTable.map(table -> table.stored().shape().get(1)).orElse(1L);
    if (queryOffsets.isPresent()) {
      int[] offsets = readQueryOffsets(stream).orElseThrow();
      batch = offsets.length - 1L;
      queries = longest(steps(offsets), queries);
    }
    if (keyOffsets.isPresent()) {
      keys = longest(steps(keyOffsets.get().load(stream).toIntArray()), keys);
    }
    if (queryLengths.isPresent()) {
      queries = longest(Arrays.stream(queryLengths.get().load(stream).toIntArray()), queries);
    }
    if (keyLengths.isPresent()) {
      keys = longest(Arrays.stream(keyLengths.get().load(stream).toIntArray()), keys);
    }
    return new long[] {batch, q.size(-2), queries, keys};
  }

  Optional<int[]> readQueryOffsets(DeviceStream stream) throws IOException {
    return queryOffsets.isEmpty()
        ? Optional.empty()
        : Optional.of(queryOffsets.get().load(stream).toIntArray());
  }

  private static IntStream steps(int[] offsets) {
    return IntStream.range(1, offsets.length).map(i -> offsets[i] - offsets[i - 1]);
  }

  private static long longest(IntStream lengths, long capacity) {
    return Math.min(lengths.reduce(0, Math::max), capacity);
  }
}
