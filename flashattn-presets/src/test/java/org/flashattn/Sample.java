package org.flashattn;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;

/**
 * Thins out lists of cases for slow hosts, such as emulators. With the system property {@code
 * flashattn.test.sample} at n, one case in n is kept, the same in every run.
 */
final class Sample {
  private static final int ONE_IN =
      Integer.parseInt(System.getProperty("flashattn.test.sample", "1"));

  private Sample() {}

  /**
   * Keeps at least one. They are drawn, since a stride could fall in step with the list's loops.
   */
  static <T> List<T> of(List<T> cases) {
    if (ONE_IN <= 1) {
      return cases;
    }
    List<T> shuffled = new ArrayList<>(cases);
    Collections.shuffle(shuffled, new Random(cases.size()));
    return shuffled.subList(0, (cases.size() + ONE_IN - 1) / ONE_IN);
  }
}
