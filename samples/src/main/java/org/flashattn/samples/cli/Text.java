package org.flashattn.samples.cli;

import java.nio.file.AccessDeniedException;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.NoSuchFileException;
import java.util.Locale;
import java.util.Objects;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.Device;

/** Wording that the commands share. It does not depend on the locale. */
public final class Text {
  private Text() {}

  /** Formats as {@link String#format} does, always with a decimal point. */
  @SuppressWarnings("AnnotateFormatMethod") // The annotation would be one more dependency.
  public static String format(String format, Object... arguments) {
    return String.format(Locale.ROOT, format, arguments);
  }

  /** Returns a type's or a back end's name as the command line spells it. */
  public static String name(Enum<?> constant) {
    return constant.name().toLowerCase(Locale.ROOT);
  }

  /** Returns a size in the largest binary unit that it fills. */
  public static String bytes(long bytes) {
    int unit = (Long.SIZE - 1 - Long.numberOfLeadingZeros(bytes | 1)) / 10;
    return unit == 0
        ? bytes + " bytes"
        : format("%.1f %ciB", bytes / Math.pow(1024, unit), "KMGTPE".charAt(unit - 1));
  }

  /** Returns the rate of {@code flops} operations done in {@code millis}. */
  public static String rate(double flops, double millis) {
    double giga = flops / millis / 1e6;
    return giga < 1000 ? format("%.1f GFLOP/s", giga) : format("%.1f TFLOP/s", giga / 1000);
  }

  /** Returns the library's name and version. */
  public static String version() {
    String version = Text.class.getPackage().getImplementationVersion();
    return "flashattn " + Objects.requireNonNullElse(version, "(not packaged)");
  }

  /** Describes a device and its settings. */
  public static String describe(Device device) {
    String details =
        device.isCpu()
            ? Cpu.instructionSet() + ", " + count(Cpu.threads(), "thread")
            : name(device.backend()) + ", " + bytes(device.memoryBytes());
    return device + " (" + device.name() + ", " + details + ")";
  }

  /** Returns a number with its noun. */
  public static String count(long number, String noun) {
    return number + " " + noun + (number == 1 ? "" : "s");
  }

  /** Says that a back end is available, or why it is not. */
  public static String availability(Backend backend) {
    return backend.unavailableReason().map(reason -> "unavailable: " + reason).orElse("available");
  }

  /** Returns the cause of a failure as one line. */
  public static String reason(Throwable failure) {
    String message = failure.getMessage();
    if (message == null) {
      return failure.getCause() == null ? failure.toString() : reason(failure.getCause());
    }
    // These three have only the path as their message.
    if (failure instanceof NoSuchFileException) {
      message = "no such file or directory: " + message;
    } else if (failure instanceof AccessDeniedException) {
      message = "permission denied: " + message;
    } else if (failure instanceof FileAlreadyExistsException) {
      message = "a file is in the way: " + message;
    }
    return message.replaceAll("\\p{Cc}+", " ");
  }
}
