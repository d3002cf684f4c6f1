package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Plan;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Plans;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Test;

/** Finding devices, the CPU's settings, and options as values. */
class DeviceTest {
  @OnEveryDevice
  void aDeviceIsFoundByItsName(Target target) {
    Device device = target.device();
    assertThat(Device.of(device.toString()).withBackend(device.backend()))
        .isEqualTo(device)
        .hasSameHashCodeAs(device);
    assertThat(device.withBackend(device.backend())).isEqualTo(device);
    assertThat(device.name()).isNotBlank();
    assertThat(device.memoryBytes() == 0).isEqualTo(device.isCpu());
    assertThat(Device.all()).contains(device);
    try (DeviceStream stream = device.newStream()) {
      assertThat(stream.device()).isEqualTo(device);
      assertThat(stream.handle() == 0).isEqualTo(device.isCpu());
    }
  }

  @Test
  void theBestDeviceIsAGpuIfThereIsOne() {
    List<Device> all = Device.all();
    assertThat(all.get(0)).isEqualTo(Device.cpu()).hasToString("cpu");
    assertThat(Device.of("best")).isEqualTo(all.get(all.size() > 1 ? 1 : 0));
  }

  @Test
  void aBackEndHasDevicesOrAReason() {
    for (Backend backend : Backend.values()) {
      assertThat(backend.unavailableReason().filter(reason -> !reason.isBlank()).isPresent())
          .as("%s has a reason", backend)
          .isEqualTo(backend.devices().isEmpty());
    }
  }

  @Test
  void refusesDevicesThatDoNotExist() {
    badState(() -> Device.of("cuda:9999"), "cuda:9999 is unavailable", "SM90: ", "SM80: ");
    badState(() -> Device.of("rocm:9999"), "rocm:9999 is unavailable", "ROCM: ");
    for (String name : List.of("gpu", "", "cuda", "cuda:-1", "rocm", "cuda:99999999999")) {
      badArgument(() -> Device.of(name), '"' + name + '"', "best, cpu, cuda:N or rocm:N");
    }
    badArgument(() -> Device.cuda(-1), "index is -1");
    badArgument(() -> Device.rocm(-1), "index is -1");
    badArgument(() -> Device.cpu().withBackend(Backend.SM90), "backend is SM90", "cpu");
    badArgument(() -> Device.cpu().wrapStream(1), "the CPU has no streams");
    Expect.nullArgument(() -> Device.of(null), "name");
  }

  @Test
  void theChosenInstructionSetIsTheOneThatRuns() {
    assertThat(Cpu.instructionSets()).startsWith("portable");
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor x = stream.tensor(DataType.BF16, 1, 8, 1, 8);
      List<Plan> earlier = new ArrayList<>();
      for (String set : Cpu.instructionSets()) {
        Cpu.setInstructionSet(set);
        assertThat(Cpu.instructionSet()).isEqualTo(set);
        Plan plan = Attention.full().explain(stream, AttentionInputs.of(x, x, x));
        assertThat(earlier)
            .as("the plans before %s", plan)
            .noneMatch(it -> Plans.areAlike(it, plan));
        earlier.add(plan);
      }
    }
  }

  @Test
  void anotherArchitecturesInstructionSetIsRefused() {
    boolean arm = System.getProperty("os.arch").equals("aarch64");
    assertThat(Cpu.instructionSets().contains("neon")).isEqualTo(arm);
    String foreign = arm ? "avx2" : "neon";
    String set = Cpu.instructionSet();
    badState(() -> Cpu.setInstructionSet(foreign), foreign, "another architecture");
    assertThat(Cpu.instructionSet()).isEqualTo(set);
  }

  @Test
  void badCpuSettingsChangeNothing() {
    int threads = Cpu.threads();
    String set = Cpu.instructionSet();
    badArgument(() -> Cpu.setThreads(-1), "-1");
    badArgument(() -> Cpu.setThreads(Integer.MAX_VALUE), "2147483647");
    badArgument(() -> Cpu.setInstructionSet("mmx"), "mmx");
    Expect.nullArgument(() -> Cpu.setInstructionSet(null), "name");
    assertThat(Cpu.threads()).isEqualTo(threads).isPositive();
    assertThat(Cpu.instructionSet()).isEqualTo(set);
  }

  @Test
  void attentionIsAnImmutableValue() {
    Attention causal = Attention.causal();
    Attention windowed = causal.windowLeft(7).windowRight(0);
    assertThat(causal).isEqualTo(Attention.causal()).isNotEqualTo(windowed).hasToString("causal");
    assertThat(windowed)
        .isEqualTo(causal.windowRight(0).windowLeft(7))
        .hasSameHashCodeAs(causal.windowRight(0).windowLeft(7))
        .hasToString("causal, window_left=7, window_right=0");
  }
}
