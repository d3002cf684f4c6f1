package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Borrowed.FLOATS;
import static org.flashattn.fixtures.Expect.badArgument;

import java.lang.reflect.Method;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.flashattn.fixtures.Borrowed;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Threads;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledForJreRange;
import org.junit.jupiter.api.condition.JRE;

/**
 * Tensors over memory segments and their buffers. The tests are compiled for JDK 17, so they use
 * reflection; scripts/check_packaging.py runs them on a newer one, and also calls the typed method.
 */
@Tag("kernels")
@EnabledForJreRange(min = JRE.JAVA_22, disabledReason = "arenas came with Java 22")
class ClosedArenaTest {
  private static final String CAUSE = "arena that is closed";

  @AutoClose private final DeviceStream cpu = Device.cpu().newStream();

  private final List<Function<Object, Tensor>> wrappings =
      List.of(
          segment -> cpu.wrapSegment(segment, FP32, FLOATS),
          segment -> cpu.wrap(bufferOf(segment), FP32, FLOATS),
          segment -> cpu.wrap(bufferOf(segment).position(64).asFloatBuffer(), FP32, FLOATS));

  @Test
  void everyUseThrowsOnceTheArenaIsClosed() {
    for (String kind : List.of("ofConfined", "ofShared")) {
      for (Function<Object, Tensor> wrap : wrappings) {
        Object arena = call("Arena", null, kind);
        Object segment = allocate(arena);
        Borrowed borrowed = new Borrowed(cpu, wrap.apply(segment));
        borrowed.runAndVerify();

        call("Arena", arena, "close");
        borrowed.verifyThatEveryUseThrows(CAUSE);
        Expect.closed(() -> wrap.apply(segment), CAUSE);
      }
    }
  }

  @Test
  void aCloseDuringACallWaitsForIt() throws Exception {
    for (Function<Object, Tensor> wrap : wrappings) {
      Object arena = call("Arena", null, "ofShared");
      new Borrowed(cpu, wrap.apply(allocate(arena)))
          .freeWhileRunning(() -> call("Arena", arena, "close"), CAUSE);
    }
  }

  /** It could be closed during another thread's call. */
  @Test
  void aConfinedArenaServesOnlyItsThread() throws Exception {
    Object arena = call("Arena", null, "ofConfined");
    for (Function<Object, Tensor> wrap : wrappings) {
      Borrowed borrowed = new Borrowed(cpu, wrap.apply(allocate(arena)));
      Threads.together(List.of(() -> Expect.badState(borrowed::runAndVerify, "k ", "confined")));
      borrowed.runAndVerify();
    }
    call("Arena", arena, "close");
  }

  @Test
  void anAutomaticArenaLastsAsLongAsTheTensorWhoseCallsAllocateNothing() {
    for (Function<Object, Tensor> wrap : wrappings) {
      Borrowed borrowed = new Borrowed(cpu, wrap.apply(allocate(call("Arena", null, "ofAuto"))));
      System.gc();
      borrowed.runAndVerify();
      borrowed.verifyThatACallAllocatesNothing();
    }
  }

  @OnEveryDevice
  void aSegmentStaysOnTheCpuAndFeedsAnyDevice(Target target) {
    try (DeviceStream stream = target.open()) {
      Object segment = allocate(call("Arena", null, "ofAuto"));
      bufferOf(segment).asFloatBuffer().put(Numbers.counting(6));
      Tensor host = stream.wrapSegment(segment, FP32, 6);
      assertThat(host.device()).isEqualTo(Device.cpu());
      assertThat(stream.tensor(FP32, 6).copyFrom(host).toFloatArray())
          .isEqualTo(Numbers.counting(6));
    }
  }

  @Test
  void unsuitableSegmentsAreRefusedWithTheCause() {
    Object heap = Foreign.ofBuffer(ByteBuffer.allocate(16));
    badArgument(() -> cpu.wrapSegment(heap, FP32, 4), "segment is on the heap", "native");
    Object frozen = Foreign.ofBuffer(ByteBuffer.allocateDirect(16).asReadOnlyBuffer());
    badArgument(() -> cpu.wrapSegment(frozen, FP32, 5), "segment has 16 bytes", "20");
    badArgument(() -> cpu.wrapSegment(frozen, FP32, 4).copyFrom(new float[4]), "read-only");
    Expect.nullArgument(() -> cpu.wrapSegment(null, FP32, 4), "segment");
  }

  private static Object allocate(Object arena) {
    return call("Arena", arena, "allocate", 4L * FLOATS + 64, 64L);
  }

  private static ByteBuffer bufferOf(Object segment) {
    ByteBuffer buffer = (ByteBuffer) call("MemorySegment", segment, "asByteBuffer");
    return buffer.order(ByteOrder.LITTLE_ENDIAN);
  }

  /** Calls a method of java.lang.foreign whose parameters are all long. */
  private static Object call(String type, Object target, String name, Object... arguments) {
    Class<?>[] parameters = new Class<?>[arguments.length];
    Arrays.fill(parameters, long.class);
    try {
      Method method = Class.forName("java.lang.foreign." + type).getMethod(name, parameters);
      return method.invoke(target, arguments);
    } catch (ReflectiveOperationException e) {
      throw new LinkageError(name, e);
    }
  }
}
