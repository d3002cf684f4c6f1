package org.flashattn.samples.cli;

import java.util.List;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.Device;
import picocli.CommandLine.Option;

/** The options that say where a command runs. */
public final class DeviceOptions {
  private static final String BEST = "best";

  @Option(
      names = "--device",
      paramLabel = "DEVICE",
      description = "best (the default: a GPU if one is usable), cpu, cuda:N or rocm:N.")
  private String device = BEST;

  @Option(
      names = "--backend",
      paramLabel = "NAME",
      description = "The set of kernels, as 'info' lists them. Default: the device's fastest.")
  private Backend backend;

  @Option(
      names = "--threads",
      paramLabel = "N",
      description = "Threads for a call on the CPU. Default: one for each of the JVM's processors.")
  private Integer threads;

  @Option(
      names = "--instruction-set",
      paramLabel = "NAME",
      description = "The CPU's kernels, as 'info' lists them. Default: the fastest.")
  private String instructionSet;

  /** Applies the CPU's settings and returns the chosen device. */
  public Device select() {
    if (threads != null) {
      Cpu.setThreads(threads);
    }
    if (instructionSet != null) {
      Cpu.setInstructionSet(instructionSet);
    }
    if (backend == null) {
      return Device.of(device);
    }
    if (!device.equals(BEST)) {
      return Device.of(device).withBackend(backend);
    }
    List<Device> devices = backend.devices();
    if (devices.isEmpty()) {
      throw new IllegalStateException(
          "back end " + Text.name(backend) + " is " + Text.availability(backend));
    }
    return devices.get(0);
  }
}
