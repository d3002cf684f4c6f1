package org.flashattn.samples.tools.replay;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.UnaryOperator;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;
import org.flashattn.internal.safetensors.ElementType;
import org.flashattn.samples.tools.replay.Draft.Entry;

/** Makes a file from a seed, by changing a good one's contents, its JSON or its bytes. */
final class Mutator {
  private static final int MOST_ELEMENTS = 1 << 14;

  /** A tensor without elements costs a file nothing, whatever its other sizes are. */
  private static final List<Long> SIZES =
      List.of(0L, 0L, 0L, 1L, 1L, 2L, 3L, 64L, 65L, 577L, 1L << 40, 999_999_999_999_999_999L);

  private static final List<Long> INTEGERS =
      List.of(-2L, -1L, 0L, 1L, 64L, 1_000_000_001L, (1L << 31) - 1, -1L << 31, Long.MIN_VALUE);
  private static final List<String> VALUES =
      List.of(
          ("None,True,False,0,1,-1,2,16,64,65,0.5,-0,nan,inf,1e38,1e999999999,1e-999999999,,%s,"
                  + "1000000000,2147483647,2147483648,1099511627776,9223372036854775807,"
                  + "-9223372036854775808,18446744073709551615,two\nlines,\u0000,\u00e9")
              .split(",", -1));
  private static final List<String> JSON =
      List.of(
          ("{ } [ ] , : \" \\ null true -1 0 1.5 1e9 {} [] \"\" \"\\ud800\" \"\\u12\" \"\\n\" \u00ff "
                  + "4294967296 9223372036854775808 \"__metadata__\" \"F64\" \"shape\" \"q\"")
              .split(" ", -1));
  private static final Pattern TOKEN = Pattern.compile("\"[^\"]*\"|\\d+|.", Pattern.DOTALL);

  private final SplittableRandom random;
  private final List<Draft> examples = new ArrayList<>(Draft.examples());
  private final Draft draft;

  private Mutator(long seed) {
    random = new SplittableRandom(seed);
    draft = examples.remove(random.nextInt(examples.size()));
  }

  static byte[] file(long seed) {
    return new Mutator(seed).mutate();
  }

  private byte[] mutate() {
    int level = random.nextInt(6);
    if (level > 1) {
      do {
        changeContents();
      } while (random.nextBoolean());
    }
    byte[] file = draft.toBytes(random);
    return level == 0 ? changeBytes(file) : level == 1 ? changeJson(file) : file;
  }

  private void changeContents() {
    Draft other = pick(examples);
    String name = pick(draft.tensors.keySet());
    Entry entry = draft.tensors.get(name);
    switch (random.nextInt(10)) {
      case 0 -> {
        String option = other.options.isEmpty() ? "op" : pick(other.options.keySet());
        draft.options.put(option, other.options.getOrDefault(option, "attention"));
      }
      case 1, 2 -> {
        String option = draft.options.isEmpty() ? "op" : pick(draft.options.keySet());
        draft.options.put(option, pick(VALUES));
      }
      case 3 -> {
        String borrowed = pick(other.tensors.keySet());
        draft.tensors.put(borrowed, random.nextBoolean() ? other.tensors.get(borrowed) : entry);
      }
      case 4 -> draft.tensors.keySet().removeIf(it -> it.equals(name) && draft.tensors.size() > 1);
      case 5 -> {
        ElementType type = pick(List.of(ElementType.values()));
        draft.tensors.put(name, new Entry(type, entry.shape(), entry.integers()));
      }
      case 6 -> reshape(name, this::changeShape);
      case 7 -> draft.tensors.replaceAll((unused, it) -> changeAnInteger(it));
      default -> {
        // The same change to each axis of some size keeps the shapes in agreement.
        Long from = entry.shape().isEmpty() ? Long.valueOf(1) : pick(entry.shape());
        Long to = pick(SIZES);
        for (String each : List.copyOf(draft.tensors.keySet())) {
          reshape(each, shape -> shape.stream().map(n -> n.equals(from) ? to : n).toList());
        }
      }
    }
  }

  private void reshape(String name, UnaryOperator<List<Long>> change) {
    Entry old = draft.tensors.get(name);
    Entry entry = new Entry(old.type(), change.apply(old.shape()), old.integers());
    draft.tensors.put(name, entry.elements() <= MOST_ELEMENTS ? entry : old);
  }

  private List<Long> changeShape(List<Long> old) {
    List<Long> shape = new ArrayList<>(old);
    switch (old.isEmpty() ? 0 : random.nextInt(5)) {
      case 0 -> shape.add(random.nextInt(old.size() + 1), pick(SIZES));
      case 1 -> shape.remove(random.nextInt(old.size()));
      case 2 -> shape.subList(random.nextInt(old.size()), old.size()).clear();
      default -> shape.set(random.nextInt(old.size()), pick(SIZES));
    }
    return shape;
  }

  private Entry changeAnInteger(Entry entry) {
    List<Long> integers = new ArrayList<>(entry.integers());
    int at = random.nextInt(integers.size());
    Long near = integers.get(at) + random.nextInt(-2, 3);
    integers.set(at, random.nextInt(3) == 0 ? pick(INTEGERS) : near);
    return new Entry(entry.type(), entry.shape(), integers);
  }

  /** The length before the JSON stays right. */
  private byte[] changeJson(byte[] file) {
    int length = (int) ByteBuffer.wrap(file).order(LITTLE_ENDIAN).getLong();
    String json = new String(file, Long.BYTES, length, ISO_8859_1);
    List<String> tokens =
        new ArrayList<>(TOKEN.matcher(json).results().map(MatchResult::group).toList());
    do {
      int at = random.nextInt(tokens.size());
      tokens.set(
          at,
          switch (random.nextInt(6)) {
            case 0 -> "";
            case 1 -> pick(tokens);
            case 2 -> tokens.get(at).repeat(tokens.get(at).length() > 99 ? 1 : 2000);
            case 3 -> tokens.get(at) + pick(JSON);
            default -> pick(JSON);
          });
    } while (random.nextInt(3) == 0);
    byte[] header = String.join("", tokens).getBytes(ISO_8859_1);
    int data = Long.BYTES + length;
    return ByteBuffer.allocate(file.length - length + header.length)
        .order(LITTLE_ENDIAN)
        .putLong(header.length)
        .put(header)
        .put(file, data, file.length - data)
        .array();
  }

  private byte[] changeBytes(byte[] file) {
    ByteBuffer bytes = ByteBuffer.wrap(file).order(LITTLE_ENDIAN);
    switch (random.nextInt(4)) {
      case 0 -> {
        return Arrays.copyOf(file, random.nextInt(file.length + 9));
      }
      case 1 -> bytes.putLong(0, bytes.getLong(0) + pick(INTEGERS));
      default -> {
        int header = Long.BYTES + (int) bytes.getLong(0);
        do {
          int at = random.nextInt(header);
          bytes.put(at, (byte) (file[at] ^ (1 << random.nextInt(8))));
        } while (random.nextInt(3) == 0);
      }
    }
    return file;
  }

  private <T> T pick(Collection<T> choices) {
    return List.copyOf(choices).get(random.nextInt(choices.size()));
  }
}
