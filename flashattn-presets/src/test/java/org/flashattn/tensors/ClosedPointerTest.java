package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Borrowed.FLOATS;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.function.Consumer;
import java.util.function.UnaryOperator;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.fixtures.Borrowed;
import org.flashattn.fixtures.Expect;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Tensors over a JavaCPP pointer whose memory is freed behind their back. */
@Tag("kernels")
class ClosedPointerTest {
  private static final String CAUSE = "deallocated";
  private static final List<UnaryOperator<Pointer>> DERIVATIONS =
      List.of(
          owner -> owner,
          owner -> owner.getPointer(128),
          owner -> owner.getPointer(64).getPointer(BytePointer.class, 256),
          FloatPointer::new);

  @AutoClose private final DeviceStream cpu = Device.cpu().newStream();

  @Test
  void everyUseThrowsOnceTheOwnerIsGone() {
    for (Consumer<Pointer> free : List.<Consumer<Pointer>>of(Pointer::close, Pointer::deallocate)) {
      for (UnaryOperator<Pointer> derive : DERIVATIONS) {
        Pointer owner = newOwner();
        Pointer derived = derive.apply(owner);
        Borrowed borrowed = borrow(derived);
        borrowed.runAndVerify();

        free.accept(owner);
        assertThat(owner.isNull()).as("the memory is freed").isTrue();
        borrowed.verifyThatEveryUseThrows(CAUSE);
      }
    }
  }

  @Test
  void everyUseThrowsOnceTheOwnersScopeHasEnded() {
    Borrowed borrowed;
    try (PointerScope scope = new PointerScope()) {
      borrowed = borrow(newOwner().getPointer(128));
      assertThat(PointerScope.getInnerScope()).isSameAs(scope);
      borrowed.runAndVerify();
    }
    borrowed.verifyThatEveryUseThrows(CAUSE);
  }

  @Test
  void aPointerWhoseOwnerIsGoneAlreadyIsRefused() {
    for (UnaryOperator<Pointer> derive : DERIVATIONS.subList(1, DERIVATIONS.size())) {
      Pointer owner = newOwner();
      Pointer derived = derive.apply(owner);
      owner.close();
      Expect.closed(() -> cpu.wrap(derived, FP32, 4), "pointer borrows", CAUSE);
    }
  }

  @Test
  void aCloseDuringACallTakesEffectAfterIt() throws Exception {
    for (UnaryOperator<Pointer> derive : DERIVATIONS) {
      Pointer owner = newOwner();
      borrow(derive.apply(owner)).freeWhileRunning(owner::close, CAUSE);
      assertThat(owner.isNull()).as("the memory is freed").isTrue();
    }
  }

  @Test
  void callsAllocateNothingAndLeaveThePointerOpen() {
    try (Pointer owner = newOwner()) {
      borrow(owner.getPointer(128)).verifyThatACallAllocatesNothing();
      cpu.close();
      assertThat(owner.isNull()).isFalse();
    }
  }

  @Test
  void pointersThatOwnNothingServeToo() {
    ByteBuffer buffer = ByteBuffer.allocateDirect(4 * 64_128).order(ByteOrder.LITTLE_ENDIAN);
    Pointer overBuffer = new FloatPointer(buffer.asFloatBuffer()).getPointer(128);
    new Borrowed(cpu, cpu.wrap(overBuffer, FP32, 64_000)).runAndVerify();

    Pointer bare = Pointer.malloc(4L * FLOATS + 512).capacity(4L * FLOATS + 512);
    borrow(new FloatPointer(bare).getPointer(128)).runAndVerify();
    Pointer.free(bare);
  }

  private static Pointer newOwner() {
    return new FloatPointer(FLOATS + 128L);
  }

  private Borrowed borrow(Pointer pointer) {
    return new Borrowed(cpu, cpu.wrap(pointer, FP32, FLOATS));
  }
}
