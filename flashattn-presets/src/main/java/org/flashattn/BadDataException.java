package org.flashattn;

/**
 * A kernel has found bad offsets, lengths, pages, positions, indices or new tokens in a tensor. It
 * has treated that sequence as empty or left out its append, and has served the others. The stream
 * stays usable.
 *
 * <p>On the CPU the call itself throws this. On a GPU the stream's next {@link
 * DeviceStream#synchronize}, {@link DeviceStream#check}, copy to the CPU or {@link
 * DeviceStream#close} does, once.
 */
public final class BadDataException extends IllegalArgumentException {
  private static final long serialVersionUID = 1L;

  BadDataException(String message) {
    super(message);
  }
}
