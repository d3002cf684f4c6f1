package org.flashattn.samples.tools.bench;

import java.io.IOException;
import java.util.Optional;
import java.util.function.DoubleSupplier;
import org.flashattn.Backend;
import org.flashattn.samples.cli.Text;

/**
 * One line of the benchmark.
 *
 * @param group a word that selects related rows
 * @param name the name that the peers' script gives the same work
 * @param onCpu whether the row is for the CPU rather than a GPU
 * @param backend the back end that it runs on, if not the device's own
 * @param setup makes the row ready to be timed
 */
record Row(String group, String name, boolean onCpu, Optional<Backend> backend, Setup setup) {
  interface Setup {
    /** Makes the inputs and checks the result. What it returns times a round, in ms for a call. */
    DoubleSupplier start(Trial trial) throws IOException;
  }

  static Row gpu(String group, String name, Setup setup) {
    return new Row(group, name, false, Optional.empty(), setup);
  }

  static Row cpu(String group, String name, Setup setup) {
    return new Row(group, name, true, Optional.empty(), setup);
  }

  /** Returns the same work on a given back end, whose name then leads the group and the name. */
  Row on(Backend other) {
    String prefix = Text.name(other);
    return new Row(prefix + "-" + group, prefix + " " + name, onCpu, Optional.of(other), setup);
  }
}
