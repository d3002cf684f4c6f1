package org.flashattn.samples;

import static org.flashattn.DataType.BF16;

import org.flashattn.Cpu;
import org.flashattn.DeviceStream;
import org.flashattn.Plan;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.OutputCheck;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.Demo;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.testkit.Window;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;

/** Runs {@link Demo}, and checks its output. */
@Command(
    name = "demo",
    description = {
      "Run one causal layer of a language model.",
      "Shows the kernel taken, its error, its speed and the memory that it saves."
    })
final class DemoCommand extends ExampleCommand {
  private static final int MOST_TOKENS = 1 << 20;

  @Option(
      names = "--tokens",
      paramLabel = "N",
      description = "The prompt's length. Default: 16384 on a GPU, 2048 or 4096 on the CPU.")
  private Integer tokens;

  @Override
  void validate() {
    requireWithin("--tokens", tokens, MOST_TOKENS);
  }

  @Override
  void run(DeviceStream stream) {
    int usual = !stream.device().isCpu() ? 16384 : Cpu.threads() < 8 ? 2048 : 4096;
    int length = tokens != null ? tokens : usual;
    Shape shape =
        Shape.dense(1, length, Demo.QUERY_HEADS, Demo.KEY_HEADS, Demo.HEAD_SIZE, Window.CAUSAL);
    print(
        "Layer",
        "causal, %s, %d query and %d key heads of size %d, bf16",
        Text.count(length, "token"),
        shape.queryHeads(),
        shape.keyHeads(),
        shape.headSize());
    Activations x = Activations.allocate(stream, shape, BF16).fill(new RandomTensors(stream));
    Tensor out = stream.tensor(BF16, x.q().shape());

    PreparedCall call = Demo.prepare(stream, x.q(), x.k(), x.v(), out);
    Plan plan = call.plan();
    print("Kernel", "%s%s", plan.kernel(), plan.fallbackReason().map(why -> ": " + why).orElse(""));

    call.run();
    stream.synchronize();
    double error = new OutputCheck(shape, x.q(), out, x).largestError(Precision.EXACT);
    print("Error", "%.1e relative to plain fp64, on sampled rows", error);

    double millis = Demo.fastestMillis(stream, call);
    print("Speed", "%.2f ms, %s", millis, Text.rate(shape.flops(), millis));

    long scoreBytes = (long) shape.queryHeads() * length * length * BF16.bits() / Byte.SIZE;
    print(
        "Memory",
        "%s of workspace, where plain attention stores %s of scores",
        Text.bytes(plan.workspaceBytes()),
        Text.bytes(scoreBytes));
  }
}
