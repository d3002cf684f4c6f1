package org.flashattn.internal.safetensors;

import java.io.IOException;

/** A file is not a whole and consistent safetensors file. The message gives the cause. */
public final class MalformedFileException extends IOException {
  private static final long serialVersionUID = 1;

  MalformedFileException(String message) {
    super(message);
  }

  MalformedFileException(String message, Throwable cause) {
    super(message, cause);
  }
}
