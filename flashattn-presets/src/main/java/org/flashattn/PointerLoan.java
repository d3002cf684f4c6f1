package org.flashattn;

import org.bytedeco.javacpp.Pointer;

/**
 * Memory of a JavaCPP pointer. A derived pointer, as from {@code getPointer}, keeps its address
 * when the owner is closed, but shares the owner's count of references, which then becomes -1.
 */
final class PointerLoan implements Loan {
  private final Pointer pointer;
  // False if JavaCPP does not free the memory, as with that of malloc.
  private final boolean counted;
  private volatile boolean freed;

  PointerLoan(Pointer pointer) {
    this.pointer = pointer;
    counted = countOwner(pointer);
    freed = !counted && isOrphan(pointer);
  }

  @Override
  public void requireOpen(String name) {
    require(name, 1);
  }

  @Override
  public void hold(String name) {
    requireOpen(name);
    if (counted) {
      // If this is the only reference, the owner is freeing the memory and it must not be released.
      pointer.retainReference();
      require(name, 2);
    }
  }

  @Override
  public void release() {
    if (counted) {
      pointer.releaseReference();
    }
  }

  private void require(String name, int references) {
    if (freed || pointer.isNull() || (counted && pointer.referenceCount() < references)) {
      freed = true;
      throw new AlreadyClosedException(name + " borrows a Pointer that has been deallocated");
    }
  }

  /**
   * Outside a PointerScope the count starts at 0, so releasing a call's reference would free the
   * memory. This counts the owner's, whose close frees it as before.
   */
  private static synchronized boolean countOwner(Pointer pointer) {
    if (pointer.referenceCount() == 0) {
      pointer.retainReference();
    }
    return pointer.referenceCount() > 0;
  }

  /** Whether it was derived from a pointer that is closed, which only its description reveals. */
  private static boolean isOrphan(Pointer pointer) {
    return new Pointer(pointer).toString().contains("[address=0x0,");
  }
}
