package org.flashattn.samples.tools.replay;

import static java.nio.ByteOrder.LITTLE_ENDIAN;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.TreeMap;
import org.flashattn.internal.safetensors.ElementType;
import org.flashattn.internal.safetensors.FileBuilder;

/** What a file for {@code replay} will hold. Its header is always true to its data. */
final class Draft {
  /**
   * A tensor.
   *
   * @param integers the contents of an I32 or I64 one, repeated as need be. Others hold any bits
   */
  record Entry(ElementType type, List<Long> shape, List<Long> integers) {
    /** As a double, which does not overflow. */
    double elements() {
      return shape.stream().mapToDouble(size -> size).reduce(1, (a, b) -> a * b);
    }
  }

  /** A billion sequences without a token, which must take no time. */
  private static final String EMPTY = "1000000000 0 64 8";

  final Map<String, String> options = new TreeMap<>();
  final Map<String, Entry> tensors = new TreeMap<>();

  /** A good file for each operation. Together they have every tensor and every option. */
  static List<Draft> examples() {
    return List.of(
        attention("F32 q 2 3 4 8", "F32 k 2 5 2 8", "F32 v 2 5 2 6")
            .with("F32 d_out 2 3 4 6", "F32 d_lse 2 3 4", "F32 alibi 4", "F32 sinks 4")
            .with("F32 bias 1 4 3 5", "BOOL mask 2 1 3 5", "I64 k_len 2 = 5 1")
            .with("I32 q_len 2 = 3 2")
            .set("causal=True", "scale=0.5", "softcap=9", "dropout=0.1", "seed=1", "offset=2")
            .set("stats=True", "probs=True", "deterministic=True", "format=pt"),
        attention("BF16 q 1 2 3 8", "BF16 k 1 2 70 8", "BF16 v 1 2 70 8")
            .set("layout=bhsd", "window_left=9", "window_right=1", "diagonal=3", "chunk=40")
            .set("precision=int8", "batch_invariant=True"),
        attention("F16 q 4 2 8", "F16 k 140 1 8", "F16 v 140 1 8", "F16 d_out 4 2 8")
            .with("I32 cu_q 3 = 0 1 4", "I64 cu_k 3 = 0 9 140")
            .set("causal=True", "moba_block=64", "moba_topk=2", "probs=True"),
        attention("BF16 q 2 1 2 8", "U8 k 3 4 2 4", "U8 v 3 4 2 4", "I32 k_len 2 = 7 2")
            .with("I32 page_table 2 2 = 2 0 1 -1", "F32 k_scale 3 4 2 1", "F32 k_zero 1 1 2 8")
            .with("F32 v_scale 1 1 1 1", "F32 v_zero 1 1 1 1")
            .set("cache=uint4", "probs=True"),
        attention("I8 q 1 3 1 8", "I8 k 1 70 1 8", "F8_E4M3 v 1 70 1 8", "F32 q_scale 1 1 1 1")
            .with("F32 k_scale 1 2 1 1", "BOOL block_mask 1 1 1 2")
            .set("scale_block=64", "block_q=16", "block_k=64"),
        attention("F16 q 1 2 1 8", "F8_E5M2 k 1 70 1 8", "I32 block_lists 1 1 2 2 = 0 1 1 -1")
            .set("v_from_k=4", "block_q=1", "block_k=64"),
        attention("BF16 q 1 2 2 576", "U8 k 1 3 1 656", "I64 indices 1 2 2 = 2 0 -1 1")
            .set("cache=mla656", "v_from_k=512"),
        attention("F32 q " + EMPTY, "F32 k " + EMPTY, "F32 v " + EMPTY, "F32 d_out " + EMPTY)
            .set("causal=True", "moba_block=64", "moba_topk=2"),
        operation(
                "append", "F16 k_new 3 2 8", "F16 v_new 3 2 4", "F16 q 3 4 8", "F8_E4M3 k 3 2 2 8")
            .with("F8_E5M2 v 3 2 2 4", "F32 k_scale 3 2 2 1", "F32 v_scale 3 2 2 1", "F32 cos 5 2")
            .with("F32 sin 5 2", "I32 cu_q 3 = 0 1 3", "I32 k_len 2 = 1 1")
            .with("I32 page_table 2 2 = 2 -1 0 1", "I64 positions 3 = 4 0 1")
            .set("rotary=halves", "rotary_start=2", "dynamic_scales=True"),
        operation("append", "BF16 k_new 1 2 1 576", "U8 k 1 4 1 656", "I32 k_len 1 = 2")
            .set("cache=mla656", "v_from_k=512"),
        operation("softmax", "BF16 scores 2 3 9").set("causal=True", "scale=2", "diagonal=1"),
        operation("softmax_extend", "F32 old_probs 3 4", "F32 old_lse 3", "F32 scores 3 5"),
        operation("softmax_matmul", "F32 scores 1 4 3 5", "F16 v 1 5 2 8"),
        operation("merge", "F16 outs 3 2 8", "F32 lses 3 2"));
  }

  private static Draft attention(String... tensors) {
    return new Draft().with(tensors);
  }

  private static Draft operation(String name, String... tensors) {
    return new Draft().with(tensors).set("op=" + name);
  }

  /** Each is a type, a name, the sizes, and after "=" any integers. */
  private Draft with(String... descriptions) {
    for (String description : descriptions) {
      String[] sides = description.split(" = ", -1);
      String[] words = sides[0].split(" ", 3);
      List<Long> integers = sides.length > 1 ? numbers(sides[1]) : List.of(0L);
      tensors.put(words[1], new Entry(ElementType.valueOf(words[0]), numbers(words[2]), integers));
    }
    return this;
  }

  private Draft set(String... assignments) {
    for (String assignment : assignments) {
      String[] sides = assignment.split("=", 2);
      options.put(sides[0], sides[1]);
    }
    return this;
  }

  private static List<Long> numbers(String text) {
    return Arrays.stream(text.split(" ", -1)).map(Long::valueOf).toList();
  }

  byte[] toBytes(SplittableRandom random) {
    FileBuilder file = new FileBuilder();
    options.forEach(file::option);
    tensors.forEach(
        (name, entry) -> {
          long[] shape = entry.shape.stream().mapToLong(Long::longValue).toArray();
          file.tensor(name, entry.type.name(), contents(entry, random), shape);
        });
    return file.toBytes();
  }

  private static byte[] contents(Entry entry, SplittableRandom random) {
    int elements = (int) entry.elements();
    ByteBuffer bytes = ByteBuffer.allocate(elements * entry.type.bytes()).order(LITTLE_ENDIAN);
    random.nextBytes(bytes.array());
    for (int i = 0; i < elements; i++) {
      Long integer = entry.integers.get(i % entry.integers.size());
      if (entry.type == ElementType.I32) {
        bytes.putInt(integer.intValue());
      } else if (entry.type == ElementType.I64) {
        bytes.putLong(integer);
      }
    }
    return bytes.array();
  }
}
