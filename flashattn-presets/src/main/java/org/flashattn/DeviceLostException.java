package org.flashattn;

/**
 * The GPU has failed for good, as after a stray access by any library in the process. Nothing more
 * can run on it until the process is started again. Its streams can still be closed.
 */
public final class DeviceLostException extends IllegalStateException {
  private static final long serialVersionUID = 1L;

  DeviceLostException(String message) {
    super(message);
  }
}
