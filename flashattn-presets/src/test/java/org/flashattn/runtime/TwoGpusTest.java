package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Numbers.counting;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Backlog;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.io.TempDir;

/** Copies between two GPUs, in a JVM of their own, for which the emulator has two. */
class TwoGpusTest {
  @OnEveryGpu
  void copiesKeepTheOrderOfBothStreams(Target target, @TempDir Path folder) throws Exception {
    Backend backend = target.device().backend();
    assumeTrue(Target.isEmulated(target.device()) || backend.devices().size() > 1, "one GPU");
    ChildJvm child =
        ChildJvm.start(
            folder,
            Map.of("FLASHATTN_EMULATOR_GPUS", "gfx942,gfx942"),
            List.of(TwoGpusTest.class.getName(), backend.name()));
    assertThat(child.output()).contains("all copies arrived");
  }

  public static void main(String[] args) {
    List<Device> devices = Backend.valueOf(args[0]).devices();
    try (DeviceStream here = devices.get(0).newStream();
        DeviceStream there = devices.get(1).newStream()) {
      Backlog backlog = new Backlog(there);
      Tensor numbers = there.tensor(FP32, 2, 3).copyFrom(counting(6));
      Tensor zeros = there.tensor(FP32, 2, 3).copyFrom(new float[6]);
      Tensor source = there.tensor(FP32, 2, 3).copyFrom(zeros);

      backlog.add();
      Tensor plain = here.tensor(FP32, 2, 3).copyFrom(source.copyFrom(numbers));
      Tensor turned = here.tensor(BF16, 3, 4).slice(1, 1, 3).copyFrom(source.transpose(0, 1));
      source.copyFrom(zeros).close();
      there.synchronize();
      assertThat(plain.toFloatArray()).isEqualTo(counting(6));
      assertThat(turned.toFloatArray()).containsExactly(0, 3, 1, 4, 2, 5);

      backlog.add();
      Tensor pinned = here.pinnedTensor(FP32, 2, 3).copyFrom(numbers);
      assertThat(here.tensor(FP32, 2, 3).copyFrom(pinned).toFloatArray()).isEqualTo(counting(6));

      long bytes = here.allocatedBytes() + there.allocatedBytes();
      badArgument(() -> plain.copyFrom(numbers.transpose(0, 1)), "shape");
      assertThat(here.allocatedBytes() + there.allocatedBytes()).isEqualTo(bytes);
    }
    System.out.println("all copies arrived");
  }
}
