package org.flashattn;

import static org.flashattn.Expect.badData;

import java.util.List;
import java.util.SplittableRandom;
import java.util.function.Function;
import java.util.stream.IntStream;

/**
 * Seeded damage to an int32 tensor that kernels take addresses from.
 *
 * @param name the tensor's, in the exception
 * @param leastBad this and any higher number are bad; 0 if there is no such bound
 * @param negatives those that are bad: none, all but -1, or all
 * @param wholeRows whether a call may overlook a bad entry, though not a row of them
 */
record Corruption(
    String name, Tensor tensor, int leastBad, Negatives negatives, boolean wholeRows) {

  /** Which negative numbers are bad. */
  enum Negatives {
    NONE,
    BELOW_MINUS_ONE,
    ALL
  }

  private static final int ROUNDS = Math.max(RandomProblems.SEEDS / 25, 2);

  /** Of offsets, lengths or anything else that has to lie from 0 to {@code most}. */
  static Corruption upTo(String name, Tensor tensor, long most) {
    return new Corruption(name, tensor, (int) most + 1, Negatives.ALL, false);
  }

  Corruption inWholeRows() {
    return new Corruption(name, tensor, leastBad, negatives, true);
  }

  /**
   * Damages the tensor several times, and then restores it. Each time, every call has to be
   * reported once. In every other round the rest of the entries are scrambled too.
   */
  void survive(DeviceStream stream, SplittableRandom random, Runnable... calls) {
    int[] right = tensor.toIntArray();
    int[] used = IntStream.range(0, right.length).filter(i -> right[i] >= 0).toArray();
    int width = wholeRows ? (int) tensor.size(-1) : 1;
    for (int round = 0; round < ROUNDS; round++) {
      int[] wrong = right.clone();
      for (int i = 0; round % 2 == 1 && i < wrong.length; i++) {
        wrong[i] = random.nextInt(3) == 0 ? anyNumber(right, random) : wrong[i];
      }
      int first = used[random.nextInt(used.length)] / width * width;
      for (int i = first; i < first + width; i++) {
        wrong[i] = badNumber(random);
      }
      tensor.copyFrom(wrong);
      for (Runnable call : calls) {
        badData(stream, call, name);
      }
    }
    tensor.copyFrom(right);
  }

  /** Mostly one that would be good in another place, as those get furthest. */
  private int anyNumber(int[] right, SplittableRandom random) {
    return switch (random.nextInt(6)) {
      case 0 -> random.nextInt();
      case 1 -> random.nextInt(-2, Math.max(leastBad, 40) + 2);
      default -> right[random.nextInt(right.length)];
    };
  }

  /** Just out of range, at the end of int32, or at any order of magnitude between. */
  private int badNumber(SplittableRandom random) {
    long beyond =
        switch (random.nextInt(3)) {
          case 0 -> 0;
          case 1 -> 1L << 31;
          default -> random.nextLong(1L << random.nextInt(1, 32));
        };
    if (negatives == Negatives.NONE || (leastBad > 0 && random.nextBoolean())) {
      return (int) Math.min(leastBad + beyond, Integer.MAX_VALUE);
    }
    return (int) Math.max((negatives == Negatives.ALL ? -1 : -2) - beyond, Integer.MIN_VALUE);
  }

  /**
   * Sets an entry that belongs to an empty sequence to each near miss and to wild numbers in turn.
   * Each call has to name the tensor in its report, and still give the right result.
   */
  static void corruptOnce(
      Target target,
      Problem problem,
      String name,
      Function<Rig, Tensor> entryOf,
      int... nearMisses) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Tensor entry = entryOf.apply(rig);
      int[] right = entry.toIntArray();
      for (int[] values :
          List.of(nearMisses, new int[] {-1, Integer.MIN_VALUE, Integer.MAX_VALUE})) {
        for (int value : values) {
          rig.poison();
          entry.copyFrom(new int[] {value});
          badData(stream, rig.call::run, name);
          rig.verify();
        }
      }
      entry.copyFrom(right);
      rig.poison();
      rig.runAndVerify();
    }
  }
}
