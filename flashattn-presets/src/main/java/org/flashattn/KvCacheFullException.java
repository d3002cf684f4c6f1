package org.flashattn;

/**
 * A {@link KvCache} has too few free pages. The cache, its sequences and the batch are as they
 * were, so the call can be repeated after freeing or truncating a sequence.
 */
public final class KvCacheFullException extends RuntimeException {
  private static final long serialVersionUID = 1;

  KvCacheFullException(String message) {
    super(message);
  }
}
