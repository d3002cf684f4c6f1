package org.flashattn;

/** Runs steps of which none may be left out because another has failed. */
final class Cleanup {
  private RuntimeException first;

  void attempt(Runnable step) {
    try {
      step.run();
    } catch (RuntimeException e) {
      if (first == null) {
        first = e;
      } else {
        first.addSuppressed(e);
      }
    }
  }

  /** Throws the first failure, if there was one. */
  void finish() {
    if (first != null) {
      throw first;
    }
  }
}
