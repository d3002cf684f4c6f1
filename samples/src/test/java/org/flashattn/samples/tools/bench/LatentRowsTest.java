package org.flashattn.samples.tools.bench;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.MLA656;

import java.io.IOException;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.layer.LatentLayer;
import org.flashattn.samples.layer.LatentShape;
import org.flashattn.samples.layer.RandomPool;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class LatentRowsTest {
  private static final LatentShape SMALL = new LatentShape(3, 700, 4, 2);

  @Test
  void smallRowsPassTheirChecksAndCountTheirWork() throws IOException {
    assertRow(LatentRows.decoding("", SMALL, BF16), "mla b3 s700 h4 q2", Work.bytes(2100 * 1152));
    assertRow(
        LatentRows.decoding("", SMALL, MLA656), "mla mla656 b3 s700 h4 q2", Work.bytes(2100 * 656));
    assertRow(
        LatentRows.decoding("", new LatentShape(2, 70, 64, 1), E4M3),
        "mla e4m3 b2 s70 h64 q1",
        Work.flops(2 * 140 * 64 * 1088));
    assertRow(
        LatentRows.sparseDecoding(SMALL, 50),
        "mla sparse decode b3 s700 h4 q2 top50",
        Work.flops(2 * 6 * 4 * 50 * 1088));
    assertRow(
        LatentRows.sparsePrompt(new LatentShape(1, 1500, 4, 9), 50),
        "mla sparse prefill q9 s1500 h4 top50",
        Work.flops(2 * 9 * 4 * 50 * 1088));
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aCallPassesItsCheckOnlyWithItsOwnOutput(Device device) {
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      assertTellsCallsApart(LatentLayer.paged(stream, SMALL, MLA656, numbers));
      assertTellsCallsApart(LatentLayer.contiguous(stream, SMALL, E4M3, numbers));
    }
  }

  private static void assertTellsCallsApart(LatentLayer layer) {
    LatentLayer.Call all = layer.overAllKeys();
    LatentLayer.Call most = layer.overListedKeys(600);
    all.prepared().run();
    assertThat(all.check()).isPositive();
    assertThatIllegalStateException().isThrownBy(most::check).withMessageContaining("wrong result");
    most.prepared().run();
    assertThat(most.check()).isPositive();
    assertThatIllegalStateException().isThrownBy(all::check).withMessageContaining("wrong result");
  }

  private static void assertRow(Row row, String name, Work work) throws IOException {
    try (RandomPool numbers = new RandomPool(Device.cpu());
        Trial trial = new Trial(Device.cpu(), numbers)) {
      row.setup().start(trial);
      Result result = trial.result(row, 1);
      assertThat(result.name()).isEqualTo(name);
      assertThat(result.work()).isEqualTo(work);
      assertThat((double) result.figures().get("error")).isPositive().isLessThan(0x1p-7);
    }
  }
}
