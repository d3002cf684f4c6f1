package org.flashattn.samples.tools.bench;

import java.util.Optional;
import java.util.function.DoubleSupplier;
import org.flashattn.Backend;

/**
 * One line of the benchmark.
 *
 * @param group a word that selects related rows
 * @param name the name, which also says what runs
 * @param onCpu whether the row is for the CPU rather than a GPU
 * @param backend the back end that it runs on, if not the device's own
 * @param setup makes the row ready to be timed
 */
record Row(String group, String name, boolean onCpu, Optional<Backend> backend, Setup setup) {
  interface Setup {
    /** Makes the inputs and checks the result. What it returns times a round, in ms for a call. */
    DoubleSupplier start(Trial trial);
  }
}
