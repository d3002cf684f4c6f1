package org.flashattn.samples.check;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.flashattn.DataType.BF16;

import java.util.concurrent.atomic.AtomicInteger;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.examples.Batching;
import org.flashattn.samples.examples.BatchingModel;
import org.flashattn.samples.examples.RandomTensors;
import org.junit.jupiter.api.Test;

class BatchingCheckTest {
  @Test
  void noticesOneWrongToken() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor table = new RandomTensors(stream).fill(stream.tensor(BF16, 2049, 4, 16));
      BatchingModel model = new BatchingModel(1, 2, 1, 8, 1, table);
      BatchingCheck check = new BatchingCheck(model);
      AtomicInteger checked = new AtomicInteger();
      try (Batching server = new Batching(stream, model, 1)) {
        server.serve(
            1,
            (tokens, outputs) -> {
              assertThat(check.errorOfRandomRow(tokens, outputs)).isLessThan(0x1p-7);
              int[] others = tokens.clone();
              others[0] ^= 1;
              assertThatIllegalStateException()
                  .isThrownBy(() -> check.errorOfRandomRow(others, outputs))
                  .withMessageContaining("wrong result: position");
              checked.incrementAndGet();
            });
      }
      assertThat(checked).hasValue(2);
    }
  }
}
