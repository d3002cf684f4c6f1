import ai.djl.Model;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.training.ParameterStore;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Random;
import java.util.function.Supplier;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.InferenceMode;
import org.bytedeco.pytorch.JitModule;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.flashattn.pytorch.FlashTorch;

/** Compares and times a model from trace.py, with and without flashattn. */
public final class Traced {
  private static final int ROUNDS = 15;

  public static void main(String[] args) throws Exception {
    if (args.length != 4 || !args[0].matches("presets|djl")) {
      System.err.println("Usage: Traced.java presets|djl FILE SEQUENCES TOKENS");
      System.exit(2);
    }
    int sequences = Integer.parseInt(args[2]);
    int tokens = Integer.parseInt(args[3]);
    long[] ids = new Random(1).longs((long) sequences * tokens, 1000, 20000).toArray();
    long[] mask = new long[ids.length];
    Arrays.fill(mask, 0, ids.length - tokens / 8, 1);
    compare(
        args[0].equals("djl")
            ? inDjl(Path.of(args[1]), ids, mask, sequences)
            : inPresets(args[1], ids, mask, sequences));
  }

  private static Supplier<float[]> inDjl(Path file, long[] ids, long[] mask, int sequences)
      throws Exception {
    Model model = Model.newInstance("traced", "PyTorch");
    model.load(file);
    return () -> {
      try (NDManager manager = model.getNDManager().newSubManager()) {
        NDList inputs =
            new NDList(
                manager.create(ids).reshape(sequences, -1),
                manager.create(mask).reshape(sequences, -1));
        ParameterStore store = new ParameterStore(manager, false);
        return model.getBlock().forward(store, inputs, false).head().toFloatArray();
      }
    };
  }

  private static Supplier<float[]> inPresets(String file, long[] ids, long[] mask, int sequences) {
    JitModule model = torch.load(file);
    return () -> {
      try (PointerScope scope = new PointerScope();
          InferenceMode mode = new InferenceMode(true)) {
        IValueVector inputs =
            new IValueVector(
                new IValue(Tensor.create(ids).reshape(sequences, -1)),
                new IValue(Tensor.create(mask).reshape(sequences, -1)));
        Tensor states = model.forward(inputs).toTensor().contiguous();
        float[] values = new float[(int) states.numel()];
        states.data_ptr_float().get(values);
        return values;
      }
    };
  }

  private static void compare(Supplier<float[]> model) {
    float[] own = model.get();
    double difference = 0;
    double largest = 0;
    try (FlashTorch flash = FlashTorch.install()) {
      float[] ours = model.get();
      for (int i = 0; i < own.length; i++) {
        difference = Math.max(difference, Math.abs(ours[i] - own[i]));
        largest = Math.max(largest, Math.abs(own[i]));
      }
      System.out.printf("%s; outputs up to %.0f differ by %.1e%n", flash, largest, difference);
    }
    double without = Double.MAX_VALUE;
    double with = Double.MAX_VALUE;
    for (int round = 0; round < ROUNDS; round++) {
      without = Math.min(without, milliseconds(model));
      try (FlashTorch flash = FlashTorch.install()) {
        with = Math.min(with, milliseconds(model));
      }
    }
    System.out.printf("%.1f ms without, %.1f with: %.2f times%n", without, with, without / with);
  }

  private static double milliseconds(Supplier<float[]> model) {
    long start = System.nanoTime();
    model.get();
    return (System.nanoTime() - start) / 1e6;
  }
}
