package org.flashattn;

/**
 * A stream, tensor, prepared call, cache or batch was used after it was closed, a sequence after it
 * was freed, or borrowed memory after its owner freed it. Nothing has run.
 */
public final class AlreadyClosedException extends IllegalStateException {
  private static final long serialVersionUID = 1L;

  AlreadyClosedException(String message) {
    super(message);
  }
}
