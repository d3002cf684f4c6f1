package org.flashattn.samples.examples.generate;

import java.util.List;
import java.util.Optional;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.generate.CachedAttention.Format;
import org.flashattn.samples.examples.generate.CachedAttention.Selection;
import picocli.CommandLine;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;

/** The options that say how keys and values are stored. */
final class CacheOptions {
  /** Calibration covers at least these positions, so that short runs all get the same scales. */
  private static final int MIN_CALIBRATED_LENGTH = 2048;

  enum Type {
    FP32(DataType.FP32),
    BF16(DataType.BF16),
    INT8(DataType.INT8),
    UINT4(DataType.UINT4X2);

    final DataType stored;

    Type(DataType stored) {
      this.stored = stored;
    }
  }

  @Option(
      names = "--cache",
      paramLabel = "TYPE",
      description = "fp32, bf16 (the default), int8 or uint4.")
  private Type type = Type.BF16;

  @Option(
      names = "--dynamic-scales",
      description =
          "Give each token of an int8 or uint4 cache its own scale. Default: scales for each"
              + " channel, calibrated on a built-in text.")
  private boolean dynamicScales;

  void validate(CommandLine command) {
    if (dynamicScales && !isQuantised()) {
      throw new ParameterException(
          command, "--cache is " + Text.name(type) + "; --dynamic-scales needs int8 or uint4");
    }
  }

  /** Makes room for {@code capacity} tokens, calibrating first if the type needs it. */
  CachedAttention open(
      DeviceStream stream,
      Llama model,
      Tokenizer tokenizer,
      int capacity,
      Optional<Selection> selection) {
    List<Calibration.Layer> calibration = List.of();
    if (isQuantised() && !dynamicScales) {
      int length =
          Math.min(model.config().maxPositions(), Math.max(MIN_CALIBRATED_LENGTH, capacity));
      int[] text = tokenizer.encode(Calibration.TEXT, true);
      calibration = Calibration.run(stream, model, text, type.stored, length);
    }
    Format format = new Format(type.stored, dynamicScales, calibration);
    return new CachedAttention(stream, model, capacity, format, selection);
  }

  DataType activations() {
    return CachedAttention.activations(type.stored);
  }

  private boolean isQuantised() {
    return type == Type.INT8 || type == Type.UINT4;
  }

  @Override
  public String toString() {
    return Text.name(type) + " cache" + (dynamicScales ? " with dynamic scales" : "");
  }
}
