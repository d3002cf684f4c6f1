package org.flashattn;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

/**
 * Where a test runs: a device and, on the CPU, an instruction set.
 *
 * <p>The system property {@code flashattn.test.backends}, a list such as {@code cpu,sm90}, narrows
 * the back ends, and makes the absence of one a failure.
 */
record Target(Device device, String instructionSet) {

  /** One device of each back end, the CPU with each of its instruction sets. */
  static List<Target> all() {
    List<Target> all = new ArrayList<>();
    for (Target target : devices()) {
      if (target.device.isCpu()) {
        Cpu.instructionSets().forEach(set -> all.add(new Target(target.device, set)));
      } else {
        all.add(target);
      }
    }
    return all;
  }

  /** One device of each back end, the CPU with its fastest instruction set. */
  static List<Target> devices() {
    List<String> sets = Cpu.instructionSets();
    return backends().stream()
        .map(backend -> backend.devices().get(0))
        .map(device -> new Target(device, device.isCpu() ? sets.get(sets.size() - 1) : ""))
        .toList();
  }

  static List<Target> gpus() {
    return devices().stream().filter(target -> !target.device.isCpu()).toList();
  }

  static boolean hasGpu() {
    return !gpus().isEmpty();
  }

  static List<Target> cudaGpus() {
    return gpus().stream().filter(target -> target.device.backend() != Backend.ROCM).toList();
  }

  static boolean hasCudaGpu() {
    return !cudaGpus().isEmpty();
  }

  private static List<Backend> backends() {
    String names = System.getProperty("flashattn.test.backends", "");
    if (names.isBlank()) {
      return Arrays.stream(Backend.values()).filter(it -> !it.devices().isEmpty()).toList();
    }
    List<Backend> named =
        Arrays.stream(names.split(",", -1))
            .map(name -> Backend.valueOf(name.strip().toUpperCase(Locale.ROOT)))
            .toList();
    for (Backend backend : named) {
      if (backend.devices().isEmpty()) {
        throw new AssertionError(
            "flashattn.test.backends names %s, which is unavailable: %s"
                .formatted(backend, backend.unavailableReason().orElseThrow()));
      }
    }
    return named;
  }

  /** AMD GPUs have only the general kernels for it. */
  static boolean tunesBackward(Device device) {
    return device.backend() != Backend.ROCM;
  }

  /** Selects the instruction set, and opens a stream. */
  DeviceStream open() {
    if (device.isCpu()) {
      Cpu.setInstructionSet(instructionSet);
    }
    return device.newStream();
  }

  @Override
  public String toString() {
    return device + " " + (device.isCpu() ? instructionSet : device.backend());
  }
}
