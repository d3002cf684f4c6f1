package org.flashattn.samples.tools;

import java.io.PrintWriter;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.Device;
import org.flashattn.samples.cli.Text;
import picocli.CommandLine.Command;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Spec;

/** Lists what this machine can run. */
@Command(name = "info", description = "List the devices, and say why a back end is unavailable.")
public final class InfoCommand implements Runnable {
  @Spec private CommandSpec spec;

  @Override
  public void run() {
    PrintWriter out = spec.commandLine().getOut();
    out.println(
        Text.format(
            "%s on Java %s, %s %s",
            Text.version(),
            Runtime.version(),
            System.getProperty("os.name"),
            System.getProperty("os.arch")));
    out.println();
    out.println("Devices");
    Device best = Device.best();
    for (Device device : Device.all()) {
      out.println("  " + Text.describe(device) + (device.equals(best) ? "  [best]" : ""));
    }
    out.println();
    out.println("Back ends");
    for (Backend backend : Backend.values()) {
      out.println(Text.format("  %-5s %s", Text.name(backend), Text.availability(backend)));
    }
    out.println();
    out.println("CPU instruction sets: " + String.join(", ", Cpu.instructionSets()));
  }
}
