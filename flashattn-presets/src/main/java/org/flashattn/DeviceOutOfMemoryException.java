package org.flashattn;

/**
 * A device has too little free memory. The call has leaked nothing, and the stream stays usable.
 */
public final class DeviceOutOfMemoryException extends RuntimeException {
  private static final long serialVersionUID = 1;

  DeviceOutOfMemoryException(String message) {
    super(message);
  }
}
