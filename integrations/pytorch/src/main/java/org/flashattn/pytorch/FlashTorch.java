package org.flashattn.pytorch;

import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import org.flashattn.Backend;
import org.flashattn.Device;

/**
 * Runs PyTorch's {@code scaled_dot_product_attention} on flashattn, with PyTorch's own autograd, in
 * JavaCPP's presets or in DJL's PyTorch engine.
 *
 * <pre>{@code
 * try (FlashTorch flash = FlashTorch.install()) {
 *   // Run or train the model as before.
 *   System.out.println(flash);
 * }
 * }</pre>
 *
 * <p>It holds for all threads of the process, and there is one at a time. A call that flashattn
 * cannot serve goes to PyTorch.
 */
public final class FlashTorch implements AutoCloseable {
  private record Counts(long calls, Map<String, Long> passedOn) {}

  // Null while this is installed.
  private Counts last;

  private FlashTorch() {}

  /**
   * Takes the calls on the CPU from now on, and leaves those on a GPU to PyTorch. It loads PyTorch
   * if need be. Call it before other threads use PyTorch's attention.
   *
   * @return the handle, which need not be closed
   * @throws IllegalStateException if there is no PyTorch, if its version or the system cannot be
   *     served, or if another handle is open
   */
  public static FlashTorch install() {
    return install(false);
  }

  /**
   * As {@link #install()}, and takes the calls on NVIDIA GPUs too. <b>That path has run from
   * Python, but never from Java.</b> It needs the plug-ins of {@code flashattn-platform}, and a
   * PyTorch with CUDA.
   *
   * @return the handle, which need not be closed
   * @throws IllegalStateException as there, and with the reason if no GPU can be used
   */
  public static FlashTorch installWithCuda() {
    // Looking for devices opens the plug-ins that suit them.
    if (Backend.SM90.devices().size() + Backend.SM80.devices().size() == 0) {
      Device.cuda(0); // Throws the reason.
    }
    return install(true);
  }

  private static FlashTorch install(boolean cuda) {
    Native.load();
    if (Native.libraries() == 0) {
      ClassLoader context = Thread.currentThread().getContextClassLoader();
      Frontend.startTheOneIn(context == null ? FlashTorch.class.getClassLoader() : context);
    }
    String failure = Native.install(cuda);
    if (failure != null) {
      throw new IllegalStateException(failure);
    }
    return new FlashTorch();
  }

  /** {@return how many calls flashattn has taken} Their backward passes are not counted. */
  public long calls() {
    return counts().calls();
  }

  /** {@return how many calls went to PyTorch, by reason} The texts are for people to read. */
  public Map<String, Long> passedOn() {
    return counts().passedOn();
  }

  /**
   * Leaves later calls to PyTorch, and keeps the counts. Calls that were taken still get their
   * gradients. Closing twice is harmless.
   */
  @Override
  public synchronized void close() {
    if (last == null) {
      last = counts();
      Native.uninstall();
    }
  }

  @Override
  public String toString() {
    Counts counts = counts();
    Object passed = counts.passedOn().isEmpty() ? "none" : counts.passedOn();
    return "flashattn took " + counts.calls() + " calls, and passed on " + passed;
  }

  private synchronized Counts counts() {
    if (last != null) {
      return last;
    }
    Map<String, Long> passedOn = new LinkedHashMap<>();
    for (int i = 0; Native.reason(i) != null; i++) {
      passedOn.put(Native.reason(i), Native.passedOn(i));
    }
    return new Counts(Native.calls(), Collections.unmodifiableMap(passedOn));
  }
}
