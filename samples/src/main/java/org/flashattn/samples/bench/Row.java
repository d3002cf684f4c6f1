package org.flashattn.samples.bench;

import java.io.IOException;
import java.util.function.DoubleSupplier;

/**
 * One line of the benchmark.
 *
 * @param group a word that selects related rows
 * @param name the name that the peers' script gives the same work
 * @param onCpu whether the row is for the CPU rather than a GPU
 * @param setup makes the row ready to be timed
 */
record Row(String group, String name, boolean onCpu, Setup setup) {
  interface Setup {
    /** Makes the inputs and checks the result. What it returns times a round, in ms for a call. */
    DoubleSupplier start(Trial trial) throws IOException;
  }

  static Row gpu(String group, String name, Setup setup) {
    return new Row(group, name, false, setup);
  }

  static Row cpu(String group, String name, Setup setup) {
    return new Row(group, name, true, setup);
  }
}
