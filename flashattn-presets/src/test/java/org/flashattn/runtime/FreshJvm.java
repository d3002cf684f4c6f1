package org.flashattn.runtime;

import static org.flashattn.DataType.BF16;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceLostException;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Borrowed;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workloads;

/** The programs that {@link FreshJvmTest} runs, each in a JVM that has not used flashattn yet. */
final class FreshJvm {
  private FreshJvm() {}

  public static void main(String[] args) throws Exception {
    switch (args[0]) {
      case "scope" -> firstCallInAScope(Backend.valueOf(args[1]));
      case "small-shared-memory" -> runEachTunedKernel();
      case "small-heap" -> decodeOverALargeCache();
      case "small-heap-paged" -> decodeOverALargeKvCache();
      case "no-gpu" -> askForTheGpu();
      case "threads" -> countThreads();
      case "incubator" -> closeAnIncubatingSegment();
      case "stray-access" -> loseTheDevice(Backend.valueOf(args[1]));
      default -> throw new IllegalArgumentException(args[0]);
    }
  }

  /** Equal scores over the values 1 and 3 give 2. */
  private static PreparedCall prepareMean(DeviceStream stream, Tensor out) {
    Tensor zeros = stream.tensor(BF16, 1, 2, 1, 1).copyFrom(new float[2]);
    Tensor v = stream.tensor(BF16, 1, 2, 1, 1).copyFrom(new float[] {1, 3});
    return Attention.full()
        .prepare(stream, AttentionInputs.of(zeros, zeros, v), AttentionResult.of(out));
  }

  static String attend(Device device) {
    try (DeviceStream stream = device.newStream()) {
      Tensor out = stream.tensor(BF16, 1, 2, 1, 1);
      prepareMean(stream, out).run();
      return device + " gives " + Arrays.toString(out.toFloatArray());
    }
  }

  private static void firstCallInAScope(Backend backend) {
    DeviceStream stream;
    Tensor out;
    PreparedCall call;
    try (PointerScope scope = new PointerScope()) {
      stream = backend.devices().get(0).newStream();
      out = stream.tensor(BF16, 1, 2, 1, 1);
      call = prepareMean(stream, out);
      call.run();
      System.out.println("inside: " + Arrays.toString(out.toFloatArray()));
      scope.deallocate();
    }
    out.copyFrom(new float[2]);
    call.run();
    System.out.println("after: " + Arrays.toString(out.toFloatArray()));
    stream.close();
  }

  private static void decodeOverALargeCache() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor cache = stream.tensor(BF16, 1, 1 << 28, 1, 8);
      cache.slice(1, 0, 4).copyFrom(Numbers.counting(32));
      Tensor q = stream.tensor(BF16, 1, 1, 1, 8).copyFrom(new float[8]);
      Tensor length = stream.tensor(DataType.INT32, 1).copyFrom(new int[] {4});
      AttentionInputs inputs = AttentionInputs.of(q, cache, cache).keyLengths(length);
      double sum = 0;
      for (int round = 0; round < 10_000; round++) {
        try (AttentionResult result = Attention.causal().forward(stream, inputs);
            PreparedCall call = Attention.causal().prepare(stream, inputs, result)) {
          for (int step = 1; step < 10; step++) {
            call.run();
          }
          sum += result.output().toFloatArray()[0];
        }
      }
      System.out.println("sum: " + sum);
    }
  }

  /** 4 GiB of pages, and 100,000 steps in which one sequence takes a token of ones. */
  private static void decodeOverALargeKvCache() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      KvCache cache =
          KvCache.builder(stream).layers(32).heads(1).headSize(8).type(BF16).pages(1 << 18).build();
      System.out.println("GiB: " + (stream.allocatedBytes() >> 30));
      KvCache.Batch batch = cache.newBatch(1, 1, 20);
      Tensor x = stream.tensor(BF16, 1, 1, 8).copyFrom(new float[] {1, 1, 1, 1, 1, 1, 1, 1});
      Tensor out = stream.tensor(BF16, 1, 1, 8);
      PreparedCall append = Append.plain().prepare(stream, batch.appendInputs(31, x, x));
      PreparedCall attention =
          Attention.causal().prepare(stream, batch.attentionInputs(31, x), AttentionResult.of(out));
      double sum = 0;
      for (int request = 0; request < 5000; request++) {
        KvCache.Sequence sequence = cache.add();
        for (int token = 0; token < 20; token++) {
          batch.extend(List.of(sequence), 1);
          append.run();
          attention.run();
        }
        sum += out.toFloatArray()[0];
        cache.free(sequence);
      }
      System.out.println("sum: " + sum);
    }
  }

  /** Checks the results of the SM80 back end, and prints its plans. */
  private static void runEachTunedKernel() {
    Side pages = Side.paged(16, 300, 9);
    List<Problem> problems = new ArrayList<>();
    problems.addAll(
        Variants.backward(
            Variants.tuned(
                Problem::featured, () -> Problem.dense(1, 200, 270).heads(2, 1).causal())));
    problems.addAll(
        Variants.tuned(Problem::scoreOptions, () -> Problem.decoding(2, pages).heads(8, 1)));
    for (int size : new int[] {128, 256}) {
      Side tokens = Side.ragged(129, 0, 17, 300).withSpare(3);
      problems.add(new Problem(tokens, tokens).size(size - 8).left(100).heads(4, 1).backward());
      problems.add(Problem.dense(13, 70, 132).heads(11, 11).size(size).backward());
      problems.add(Problem.decoding(70, pages).size(size).bias(Table.NOISE.fp32(true)));
      for (DataType type : CacheFormat.TYPES) {
        problems.add(Problem.decoding(4, pages).heads(16, 1).size(size).cache(type, Per.TOKEN));
      }
    }
    Target target = new Target(Backend.SM80.devices().get(0), "");
    Workloads workloads = new Workloads(problems);
    for (int n = 0; n < problems.size(); n++) {
      Rig.test(target, workloads.get(n)).forEach(plan -> System.out.println("plan: " + plan));
    }
  }

  private static void askForTheGpu() {
    System.out.println(attend(Device.best()));
    System.out.println(refusal(() -> Device.cuda(0)));
    System.out.println(refusal(() -> Device.rocm(0)));
  }

  private static void countThreads() {
    int initial = Cpu.threads();
    Cpu.setThreads(7);
    Cpu.setThreads(0);
    System.out.println("threads: " + List.of(initial, Cpu.threads()));
  }

  private static void closeAnIncubatingSegment() throws Exception {
    Class<?> scopes = Class.forName("jdk.incubator.foreign.ResourceScope");
    Class<?> segments = Class.forName("jdk.incubator.foreign.MemorySegment");
    try (DeviceStream stream = Device.cpu().newStream()) {
      Borrowed borrowed;
      try (var scope = (AutoCloseable) scopes.getMethod("newSharedScope").invoke(null)) {
        Object segment =
            segments
                .getMethod("allocateNative", long.class, scopes)
                .invoke(null, 4L * Borrowed.FLOATS, scope);
        ByteBuffer buffer = (ByteBuffer) segments.getMethod("asByteBuffer").invoke(segment);
        buffer.order(ByteOrder.LITTLE_ENDIAN);
        borrowed = new Borrowed(stream, stream.wrap(buffer, DataType.FP32, Borrowed.FLOATS));
        borrowed.runAndVerify();
      }
      borrowed.verifyThatEveryUseThrows("closed");
    }
  }

  /** Has a kernel read memory that was freed, as another library's mistake might. */
  private static void loseTheDevice(Backend backend) {
    DeviceStream stream = backend.devices().get(0).newStream();
    stream.handle(); // From here on it has to ask the driver about captures.
    Tensor target = stream.tensor(DataType.FP32, 64);
    Tensor stray;
    try (Tensor freed = stream.tensor(BF16, 1 << 27)) {
      stray = stream.wrap(freed.address() + (1 << 27), 128, BF16, 64);
    }
    Expect.thrown(DeviceLostException.class, () -> target.copyFrom(stray).toFloatArray(), "failed");
    Expect.thrown(DeviceLostException.class, stream::synchronize, "failed");
    Expect.thrown(DeviceLostException.class, stream::close, "failed");
    Expect.closed(stream::synchronize, "the stream is closed");
    System.out.println(attend(Device.cpu()));
  }

  static String refusal(Runnable request) {
    try {
      request.run();
      return "no refusal";
    } catch (IllegalStateException e) {
      return e.getMessage();
    }
  }
}
