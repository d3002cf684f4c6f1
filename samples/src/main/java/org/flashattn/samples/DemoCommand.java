package org.flashattn.samples;

import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Plan;
import org.flashattn.PreparedCall;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;
import org.flashattn.samples.layer.RandomPool;
import picocli.CommandLine.Command;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;
import picocli.CommandLine.Spec;

/** Runs one attention layer with the sizes of an 8-billion-parameter language model. */
@Command(
    name = "demo",
    description = {
      "Run one causal layer of a language model.",
      "Shows the kernel taken, its error, its speed and the memory that it saves."
    })
final class DemoCommand implements Runnable {
  private static final DataType TYPE = DataType.BF16;
  private static final int QUERY_HEADS = 32;
  private static final int KEY_HEADS = 8;
  private static final int HEAD_SIZE = 128;
  private static final int MAX_TOKENS = 1 << 20;
  private static final long TIMING_NANOS = 500_000_000;

  @Spec private CommandSpec spec;

  @Mixin private DeviceOptions deviceOptions;

  @Option(
      names = "--tokens",
      paramLabel = "N",
      description = "The prompt's length. Default: 16384 on a GPU, 2048 or 4096 on the CPU.")
  private Integer tokens;

  @Override
  public void run() {
    if (tokens != null && (tokens < 1 || tokens > MAX_TOKENS)) {
      throw new ParameterException(
          spec.commandLine(), "--tokens is " + tokens + "; expected 1 to " + MAX_TOKENS);
    }
    Device device = deviceOptions.select();
    int length = tokens != null ? tokens : suitableLength(device);
    LayerShape shape = LayerShape.dense(1, length, QUERY_HEADS, KEY_HEADS, HEAD_SIZE, Mask.CAUSAL);
    print("Device", Text.describe(device));
    print(
        "Layer",
        Text.format(
            "causal, %s, %d query and %d key heads of size %d, %s",
            Text.count(length, "token"), QUERY_HEADS, KEY_HEADS, HEAD_SIZE, Text.name(TYPE)));

    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      Layer layer = Layer.random(stream, shape, TYPE, numbers);
      PreparedCall call = layer.prepare();
      Plan plan = call.plan();
      print("Kernel", plan.kernel() + plan.fallbackReason().map(why -> ": " + why).orElse(""));

      call.run();
      print("Error", Text.format("%.1e relative to plain fp64, on sampled rows", layer.check()));

      double millis = fastestMillis(call, stream);
      print("Speed", Text.format("%.2f ms, %s", millis, Text.rate(shape.flops(), millis)));

      long scoreBytes = (long) QUERY_HEADS * length * length * TYPE.bits() / Byte.SIZE;
      print(
          "Memory",
          Text.format(
              "%s of workspace, where plain attention stores %s of scores",
              Text.bytes(plan.workspaceBytes()), Text.bytes(scoreBytes)));
    }
  }

  private static int suitableLength(Device device) {
    if (!device.isCpu()) {
      return 16384;
    }
    return Cpu.threads() < 8 ? 2048 : 4096;
  }

  /** Uses the host's clock, so that a GPU needs only its driver and not the CUDA toolkit. */
  private static double fastestMillis(PreparedCall call, DeviceStream stream) {
    long fastest = Long.MAX_VALUE;
    long spent = 0;
    while (spent < TIMING_NANOS) {
      long start = System.nanoTime();
      call.run();
      stream.synchronize();
      long nanos = System.nanoTime() - start;
      fastest = Math.min(fastest, nanos);
      spent += nanos;
    }
    return fastest / 1e6;
  }

  private void print(String subject, String text) {
    spec.commandLine().getOut().println(Text.format("%-7s %s", subject, text));
  }
}
