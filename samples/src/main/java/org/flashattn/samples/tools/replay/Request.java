package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Collection;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.Set;
import java.util.TreeSet;
import java.util.function.BiFunction;
import java.util.function.Function;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.ElementType;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.internal.safetensors.StoredTensor;

/**
 * The options and tensors of one file. It remembers which names an operation has asked for, so that
 * the rest can be refused before any data is read.
 */
final class Request {
  static final List<ElementType> FLOATS =
      List.of(ElementType.F16, ElementType.BF16, ElementType.F32);
  static final List<ElementType> FP32 = List.of(ElementType.F32);
  static final List<ElementType> QUERIES =
      List.of(
          ElementType.F16,
          ElementType.BF16,
          ElementType.F32,
          ElementType.I8,
          ElementType.F8_E4M3,
          ElementType.F8_E5M2);
  static final List<ElementType> CACHED =
      List.of(
          ElementType.F16,
          ElementType.BF16,
          ElementType.F32,
          ElementType.I8,
          ElementType.U8,
          ElementType.F8_E4M3,
          ElementType.F8_E5M2);
  static final List<ElementType> INTEGERS = List.of(ElementType.I32, ElementType.I64);
  static final List<ElementType> BOOLEANS = List.of(ElementType.BOOL);

  /** Metadata with which savers name their framework, as in {@code format: pt}. */
  private static final String FRAMEWORK = "format";

  /** A tensor that is in the file and has not been read yet, and what any bytes stand for. */
  record Input(SafetensorsReader file, StoredTensor stored, Optional<DataType> packed) {
    /** Leaves a tensor of another type than U8 as it is. */
    Input withBytesAs(Optional<DataType> type) {
      return stored.type() == ElementType.U8 ? new Input(file, stored, type) : this;
    }

    Tensor load(DeviceStream stream) throws IOException {
      return packed.isPresent()
          ? file.loadBytesAs(packed.get(), stored.name(), stream)
          : file.load(stored.name(), stream);
    }
  }

  private final SafetensorsReader file;
  private final Set<String> knownOptions = new LinkedHashSet<>();
  private final Set<String> knownTensors = new LinkedHashSet<>();

  Request(SafetensorsReader file) {
    this.file = file;
  }

  Input tensor(String name, List<ElementType> types) {
    knownTensors.add(name);
    StoredTensor stored = file.tensor(name);
    if (!types.contains(stored.type())) {
      throw new IllegalArgumentException(
          "tensor '%s' has type %s; expected one of %s".formatted(name, stored.type(), types));
    }
    return new Input(file, stored, Optional.empty());
  }

  Optional<Input> optionalTensor(String name, List<ElementType> types) {
    knownTensors.add(name);
    return file.tensors().containsKey(name) ? Optional.of(tensor(name, types)) : Optional.empty();
  }

  boolean flag(String name) {
    return option(name, "true or false", Request::parseFlag).orElse(false);
  }

  Optional<Long> integer(String name) {
    return option(name, "a 64-bit whole number", text -> new BigDecimal(text).longValueExact());
  }

  Optional<Integer> smallInteger(String name) {
    return option(name, "a 32-bit whole number", text -> new BigDecimal(text).intValueExact());
  }

  /** Takes two 32-bit whole numbers that come together or not at all. */
  <T> Optional<T> pair(String first, String second, BiFunction<Integer, Integer, T> combine) {
    Optional<Integer> one = smallInteger(first);
    Optional<Integer> other = smallInteger(second);
    if (one.isPresent() != other.isPresent()) {
      throw new IllegalArgumentException(
          "option '%s' is missing; expected it with '%s'"
              .formatted(one.isPresent() ? second : first, one.isPresent() ? first : second));
    }
    return one.map(value -> combine.apply(value, other.orElseThrow()));
  }

  /** Takes 64 bits written as a signed number or as an unsigned one. */
  Optional<Long> bits(String name) {
    return option(
        name,
        "a whole number from -2^63 to 2^64 - 1",
        text -> text.startsWith("-") ? Long.parseLong(text) : Long.parseUnsignedLong(text));
  }

  Optional<Double> number(String name) {
    return option(name, "a finite number", text -> new BigDecimal(text).doubleValue());
  }

  Optional<String> choice(String name, Collection<String> choices) {
    return option(
        name,
        String.join(" or ", new TreeSet<>(choices)),
        text -> {
          if (!choices.contains(text)) {
            throw new IllegalArgumentException(text);
          }
          return text;
        });
  }

  /** Throws if the file has an option or a tensor that nobody has asked for. */
  void refuseLeftovers(String operation) {
    List<String> faults = new ArrayList<>();
    List<String> options =
        file.metadata().keySet().stream().filter(name -> !name.equals(FRAMEWORK)).toList();
    leftovers("option", options, knownOptions, operation).ifPresent(faults::add);
    leftovers("tensor", file.tensors().keySet(), knownTensors, operation).ifPresent(faults::add);
    if (!faults.isEmpty()) {
      throw new IllegalArgumentException(String.join("; ", faults));
    }
  }

  private static Optional<String> leftovers(
      String kind, Collection<String> present, Set<String> known, String operation) {
    List<String> unknown = present.stream().filter(name -> !known.contains(name)).toList();
    if (unknown.isEmpty()) {
      return Optional.empty();
    }
    return Optional.of(
        "unknown %s '%s' (%s takes %s)"
            .formatted(kind, String.join("', '", unknown), operation, String.join(", ", known)));
  }

  /** Values are what Python's {@code str} makes of them, so {@code None} means not set. */
  private <T> Optional<T> option(String name, String expected, Function<String, T> parser) {
    knownOptions.add(name);
    String text = file.metadata().getOrDefault(name, "None");
    String plain = text.strip().toLowerCase(Locale.ROOT);
    if (plain.equals("none") || plain.equals("null")) {
      return Optional.empty();
    }
    try {
      return Optional.of(parser.apply(plain));
    } catch (IllegalArgumentException | ArithmeticException e) {
      throw new IllegalArgumentException(
          "option '%s' is '%s'; expected %s".formatted(name, text, expected), e);
    }
  }

  private static boolean parseFlag(String text) {
    return switch (text) {
      case "true", "1" -> true;
      case "false", "0" -> false;
      default -> throw new IllegalArgumentException(text);
    };
  }
}
