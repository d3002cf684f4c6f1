package org.flashattn.samples.tools.bench;

import java.util.List;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;

/** A prompt of 128K tokens, and the device memory that it takes beyond its inputs and output. */
final class LongPromptRow {
  private static final LayerShape SHAPE = LayerShape.dense(1, 131072, 8, 8, 128, Mask.CAUSAL);

  private LongPromptRow() {}

  static Row row() {
    return Row.gpu("memory", "memory " + SHAPE.label(), LongPromptRow::start);
  }

  private static DoubleSupplier start(Trial trial) {
    DeviceStream stream = trial.stream();
    Layer layer = trial.randomLayer(SHAPE, DataType.BF16);
    stream.synchronize();
    long freeBefore = CudaRuntime.freeBytes();
    long allocatedBefore = stream.allocatedBytes();

    PreparedCall call = layer.prepare();
    call.run();
    stream.synchronize();
    long byDriver = freeBefore - CudaRuntime.freeBytes();
    long byStream = stream.allocatedBytes() - allocatedBefore;

    trial.check(layer::check, call);
    trial.note("extra_device_bytes", byDriver);
    trial.note("extra_stream_bytes", byStream);
    trial.remark(
        Text.format(
            "beyond inputs and output: %s by the driver, %s by the stream",
            Text.bytes(Math.max(0, byDriver)), Text.bytes(byStream)));
    // One call is already longer than a round.
    return trial.timer(List.of(call), Work.flops(SHAPE.flops()), 1);
  }
}
