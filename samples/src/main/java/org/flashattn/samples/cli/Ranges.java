package org.flashattn.samples.cli;

import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.ParameterException;

/** Checks of the numbers on a command line. */
public final class Ranges {
  private Ranges() {}

  /** Reports a mistyped command unless an option's value is from 1 to {@code most}. */
  public static void requireWithin(CommandSpec spec, String option, int value, int most) {
    if (value < 1 || value > most) {
      throw new ParameterException(
          spec.commandLine(), option + " is " + value + "; expected 1 to " + most);
    }
  }
}
