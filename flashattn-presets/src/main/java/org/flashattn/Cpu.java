package org.flashattn;

import static java.util.Objects.requireNonNull;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MAX_CPU_THREADS;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;

/** Settings of the CPU back end. They hold for the whole process, from the next call on. */
public final class Cpu {
  private static final List<String> KNOWN =
      List.of("portable", "neon", "avx2", "avx512", "avx512-bf16", "amx");

  private static volatile List<String> supported = List.of();

  private Cpu() {}

  /**
   * Sets how many threads a call uses.
   *
   * @param threads the count, the calling thread included; 0 for the default, which is {@link
   *     Runtime#availableProcessors} and so heeds a container's quota
   */
  public static void setThreads(int threads) {
    int count = threads == 0 ? defaultThreads() : threads;
    Native.call(error -> FlashAttn.flashattn_cpu_set_threads(count, error));
  }

  /** {@return how many threads a call uses, the calling thread included} */
  public static int threads() {
    Native.load();
    return FlashAttn.flashattn_cpu_threads();
  }

  /**
   * Selects the kernels. The default is the fastest set that the processor has.
   *
   * @param name one of {@link #instructionSets}
   * @throws IllegalStateException if the processor lacks the instructions, or the system refuses
   *     them
   */
  public static void setInstructionSet(String name) {
    requireNonNull(name, "name is null");
    Native.call(error -> FlashAttn.flashattn_cpu_set_instruction_set(name, error));
  }

  /** {@return the instruction set in use} */
  public static String instructionSet() {
    Native.load();
    return selected();
  }

  /**
   * {@return those of {@code portable}, {@code neon}, {@code avx2}, {@code avx512}, {@code
   * avx512-bf16} and {@code amx} that the processor has and the system allows, in this order}
   */
  public static List<String> instructionSets() {
    Native.load();
    return supported;
  }

  /** Runs as the library loads, when no call can be disturbed by it. */
  static void setUp() {
    Structs structs = Structs.take();
    flashattn_error error = structs.create(flashattn_error.class, flashattn_error::new);
    // Class loaders share the C library, so a count that another one has chosen stays.
    int found = FlashAttn.flashattn_cpu_threads();
    Native.check(FlashAttn.flashattn_cpu_set_threads(0, error), error);
    int count = found == FlashAttn.flashattn_cpu_threads() ? defaultThreads() : found;
    Native.check(FlashAttn.flashattn_cpu_set_threads(count, error), error);
    detectInstructionSets(error);
    structs.recycle();
  }

  private static int defaultThreads() {
    return Math.min(Runtime.getRuntime().availableProcessors(), FLASHATTN_MAX_CPU_THREADS);
  }

  /** Tries each set in turn. */
  private static void detectInstructionSets(flashattn_error error) {
    String initial = selected();
    List<String> found = new ArrayList<>();
    for (String name : KNOWN) {
      if (FlashAttn.flashattn_cpu_set_instruction_set(name, error) == FlashAttn.FLASHATTN_OK) {
        found.add(name);
      }
    }
    Native.check(FlashAttn.flashattn_cpu_set_instruction_set(initial, error), error);
    supported = List.copyOf(found);
  }

  private static String selected() {
    return Native.string(FlashAttn.flashattn_cpu_instruction_set());
  }
}
