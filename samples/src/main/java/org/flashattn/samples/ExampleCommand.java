package org.flashattn.samples;

import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.ParameterException;
import picocli.CommandLine.Spec;

/** What the examples' commands share: a stream on the chosen device, and the form of a report. */
abstract class ExampleCommand implements Runnable {
  @Spec private CommandSpec spec;

  @Mixin private DeviceOptions deviceOptions;

  /** Checks the command's own options. */
  abstract void validate();

  abstract void run(DeviceStream stream);

  @Override
  public final void run() {
    validate();
    Device device = deviceOptions.select();
    print("Device", "%s", Text.describe(device));
    try (DeviceStream stream = device.newStream()) {
      run(stream);
    }
  }

  /** Reports a mistyped command unless an option's value is null, or from 1 to {@code most}. */
  final void requireWithin(String option, Integer value, int most) {
    String expected = most == Integer.MAX_VALUE ? "at least 1" : "1 to " + most;
    require(
        value == null || (value >= 1 && value <= most),
        option + " is " + value + "; expected " + expected);
  }

  /** Reports a mistyped command unless a condition holds. */
  final void require(boolean holds, String mistake) {
    if (!holds) {
      throw new ParameterException(spec.commandLine(), mistake);
    }
  }

  final void print(String subject, String format, Object... arguments) {
    spec.commandLine()
        .getOut()
        .println(Text.format("%-7s %s", subject, Text.format(format, arguments)));
  }
}
