package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.flashattn.testkit.KeyRange;

/** The entries of a bias or a mask. Those that no result depends on are NaN, or true. */
final class TableData {
  private final Problem problem;
  private final Table table;
  private final DataType type;
  private final long[] shape;
  private final float[] entries;

  /** Draws an entry for each key that is visible by its position and by {@code mask}, if any. */
  private TableData(
      Problem problem, Table table, DataType type, TableData mask, SplittableRandom random) {
    this.problem = problem;
    this.table = table;
    this.type = type;
    shape = table.shape(problem, "01");
    entries = new float[Math.toIntExact(shape[0] * shape[1] * shape[2] * shape[3])];
    Arrays.fill(entries, Float.NaN);
    for (int b = 0; b < problem.batch(); b++) {
      for (int h = 0; h < problem.queryHeads; h++) {
        for (int i = 0; i < problem.queries.lengths()[b]; i++) {
          KeyRange seen = problem.keysSeenBy(b, i);
          for (int j = seen.first(); j < seen.end(); j++) {
            int at = index(b, h, i, j);
            if (Float.isNaN(entries[at]) && (mask == null || mask.shows(b, h, i, j))) {
              float entry = table.draw(random, along(2, i), along(3, j));
              // A table of one entry would otherwise be apt to hide everything.
              entries[at] = entries.length == 1 ? 1 : Numbers.round(entry, type);
            }
          }
        }
      }
    }
  }

  /** Null if the problem has none. */
  static TableData mask(Problem problem, SplittableRandom random) {
    return problem.mask == null
        ? null
        : new TableData(problem, problem.mask, DataType.BOOL, null, random);
  }

  /** Null if the problem has none. */
  static TableData bias(Problem problem, TableData mask, SplittableRandom random) {
    Table bias = problem.bias;
    return bias == null
        ? null
        : new TableData(problem, bias, bias.isFp32() ? DataType.FP32 : problem.type, mask, random);
  }

  float at(int sequence, int head, int query, int key) {
    return entries[index(sequence, head, query, key)];
  }

  boolean shows(int sequence, int head, int query, int key) {
    return at(sequence, head, query, key) != Float.NEGATIVE_INFINITY;
  }

  Tensor upload(DeviceStream stream) {
    Placed placed = new Placed(stream, type, shape, table.arrangement());
    if (type == DataType.BOOL) {
      // Any byte but 0 is true.
      byte[] bytes = new byte[entries.length];
      for (int i = 0; i < bytes.length; i++) {
        bytes[i] = (byte) (entries[i] == Float.NEGATIVE_INFINITY ? 0 : 1 << (i % 9 % 8));
      }
      placed.fill(bytes);
    } else {
      placed.fill(entries);
    }
    return placed.view(false).broadcast(table.shape(problem, "1"));
  }

  private int index(int sequence, int head, int query, int key) {
    long row = (along(0, sequence) * shape[1] + along(1, head)) * shape[2] + along(2, query);
    return (int) (row * shape[3] + along(3, key));
  }

  private int along(int axis, int index) {
    return shape[axis] == 1 ? 0 : index;
  }
}
