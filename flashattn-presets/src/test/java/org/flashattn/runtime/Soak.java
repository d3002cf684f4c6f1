package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaMemGetInfo;
import static org.bytedeco.cuda.global.cudart.cudaSetDevice;
import static org.flashattn.DataType.BF16;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.ToLongFunction;
import java.util.stream.Stream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.SizeTPointer;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.PreparedCall;
import org.flashattn.SavedSequence;
import org.flashattn.Softmax;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Graphs;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Threads;
import org.flashattn.fixtures.Workload;

/**
 * The program that {@link SoakTest} runs. Its threads make tiny calls in rounds, and each round
 * makes and closes a stream, a cache and tensors, and checks their results.
 */
final class Soak {
  private static final int THREADS = 16;

  /** After each the threads end, and memory is measured. The first few are a warm-up. */
  private static final int PHASES = 10;

  private static final int WARM_UP = 3;
  private static final int REPEATS = 200;
  private static final int REQUESTS = 10;
  private static final int STEPS = 20;
  private static final int SIZE = 32;

  /** A million calls that each lost malloc's least block would grow by 18 MiB. */
  private static final long RESIDENT_SLACK = 8 << 20;

  private static final long HEAP_SLACK = 1 << 20;

  /** The driver takes device memory in pieces of 2 MiB. */
  private static final long DEVICE_SLACK = 4 << 20;

  private record Memory(long resident, long heap, long device) {
    @Override
    public String toString() {
      return "%s KiB resident, %s KiB of live objects, %s KiB on the device"
          .formatted(resident >> 10, heap >> 10, device >> 10);
    }
  }

  private final Device device;
  private final AtomicLong calls = new AtomicLong();
  private final AtomicLong rounds = new AtomicLong();
  private final List<Workload> workloads =
      Stream.of(
              new Problem(ragged(17, 1), ragged(17, 3)).causal().backward(),
              decoding(1, paged(16, 20, 3)).cache(DataType.E4M3, Per.TOKEN),
              decoding(1, paged(16, 70)).selecting(Rule.moba(64, 2).decoding()),
              decoding(1, paged(16, 9)).latent(SIZE, SIZE).type(DataType.FP32))
          .map(problem -> new Workload(problem.heads(1, 1).size(SIZE)))
          .toList();

  private Soak(Device device) {
    this.device = device;
  }

  /** Takes a back end and the number of calls. */
  public static void main(String[] args) throws Exception {
    new Soak(Backend.valueOf(args[0]).devices().get(0)).run(Long.parseLong(args[1]));
  }

  private void run(long allCalls) throws Exception {
    List<DeviceStream> streams = Stream.generate(device::newStream).limit(THREADS).toList();
    List<Memory> samples = new ArrayList<>();
    for (int phase = 1; phase <= PHASES; phase++) {
      long goal = allCalls * phase / PHASES;
      Threads.together(streams.stream().<Runnable>map(it -> () -> work(it, goal)).toList());
      samples.add(measure());
      System.out.println(calls + " calls in " + rounds + " rounds: " + samples.get(phase - 1));
    }
    streams.forEach(DeviceStream::close);

    assertThat(growth(samples, Memory::resident)).as("resident growth").isLessThan(RESIDENT_SLACK);
    assertThat(growth(samples, Memory::heap)).as("growth of the heap").isLessThan(HEAP_SLACK);
    assertThat(growth(samples, Memory::device)).as("growth on the device").isLessThan(DEVICE_SLACK);
    System.out.println("memory stayed flat");
  }

  /** From the end of the warm-up to the end. Two samples at each tell a leak from a ripple. */
  private static long growth(List<Memory> samples, ToLongFunction<Memory> kind) {
    long[] bytes = samples.stream().mapToLong(kind).toArray();
    return Math.min(bytes[PHASES - 2], bytes[PHASES - 1])
        - Math.max(bytes[WARM_UP - 2], bytes[WARM_UP - 1]);
  }

  private void work(DeviceStream lasting, long goal) {
    while (calls.get() < goal) {
      long round = rounds.getAndIncrement();
      repeatOnANewStream(workloads.get((int) (round % workloads.size())));
      serve(lasting, round % 3 == 0 ? DataType.E4M3 : BF16);
      // A stream keeps the workspace that its calls share, and nothing else.
      assertThat(lasting.allocatedBytes()).isLessThan(16 << 20);
    }
  }

  private void repeatOnANewStream(Workload workload) {
    try (DeviceStream stream = device.newStream()) {
      Rig rig = new Rig(stream, workload);
      Attention attention = workload.problem.attention();
      rig.runAndVerify();
      BackwardRig backward = workload.problem.hasBackward ? new BackwardRig(rig) : null;
      for (int n = 0; n < REPEATS; n++) {
        rig.call.run();
        attention.forward(stream, rig.inputs, rig.result);
        if (backward != null) {
          backward.call.run();
        } else if (rig.selection != null) {
          rig.selection.select.run();
        } else {
          badArgument(() -> attention.forward(stream, rig.q, rig.keyExtents, rig.q), "k has type");
        }
        calls.addAndGet(3);
      }
      rig.verify();
      if (backward != null) {
        backward.verify();
      }
    }
  }

  /** Decodes requests that fork from one prompt. All values are 1, and so is any mean of them. */
  private void serve(DeviceStream stream, DataType type) {
    float[] ones = new float[SIZE];
    Arrays.fill(ones, 1);
    KvCacheBuilder builder = KvCache.builder(stream).layers(1).heads(1).headSize(SIZE).pages(8);
    try (KvCache cache = builder.type(type).build();
        KvCache.Batch batch = cache.newBatch(1, 1, 2 * STEPS);
        Tensor x = stream.tensor(BF16, 1, 1, SIZE).copyFrom(ones);
        Tensor out = stream.tensor(BF16, 1, 1, SIZE);
        PreparedCall append = Append.plain().prepare(stream, batch.appendInputs(0, x, x));
        PreparedCall attention =
            Attention.causal()
                .prepare(stream, batch.attentionInputs(0, x), AttentionResult.of(out))) {
      KvCache.Sequence prompt = cache.add();
      batch.extend(List.of(prompt), 1);
      append.run();
      for (int request = 0; request < REQUESTS; request++) {
        KvCache.Sequence sequence = cache.fork(prompt);
        for (int step = 0; step < STEPS; step++) {
          batch.extend(List.of(sequence), 1);
          append.run();
          attention.run();
          calls.addAndGet(2);
        }
        assertThat(out.toFloatArray()).isEqualTo(ones);
        cache.free(sequence);
      }
      try (SavedSequence saved = cache.save(prompt)) {
        assertThat(cache.restore(saved).length()).isEqualTo(1);
      }
      Softmax.full().apply(stream, x).close();
      Attention.causal().explain(stream, batch.attentionInputs(0, x));
    }
  }

  private Memory measure() {
    System.gc();
    long heap = ManagementFactory.getMemoryMXBean().getHeapMemoryUsage().getUsed();
    boolean isCuda = !device.isCpu() && device.backend() != Backend.ROCM;
    return new Memory(Pointer.physicalBytes(), heap, isCuda ? usedCudaMemory() : 0);
  }

  /** That of all processes. */
  private long usedCudaMemory() {
    try (SizeTPointer free = new SizeTPointer(1);
        SizeTPointer total = new SizeTPointer(1)) {
      Graphs.ok(cudaSetDevice(device.index()));
      Graphs.ok(cudaMemGetInfo(free, total));
      return total.get() - free.get();
    }
  }
}
