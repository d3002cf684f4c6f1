package org.flashattn;

/**
 * The tie between borrowed memory and its lender, who may free it at any time. It keeps the lender
 * from the garbage collector. Its methods allocate nothing unless they throw, and messages call the
 * tensor by the given name.
 */
interface Loan {
  /** For memory of our own, and for an address that the caller vouches for. */
  Loan NONE = name -> {};

  /** Throws if the lender has freed the memory. */
  void requireOpen(String name);

  /** Likewise, and then keeps the memory until {@link #release}, if the lender has a way to. */
  default void hold(String name) {
    requireOpen(name);
  }

  default void release() {}

  default boolean isReadOnly() {
    return false;
  }
}
