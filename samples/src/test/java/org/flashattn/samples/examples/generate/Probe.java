package org.flashattn.samples.examples.generate;

import java.io.BufferedOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Optional;
import java.util.SplittableRandom;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.examples.generate.CachedAttention.Format;

/** The Java side of check_generate.py, which describes its two uses. */
final class Probe {
  private static final int ROUNDS = 3;

  private Probe() {}

  /** Takes a device, a type, a model's folder, and then "logits" or "speed" with its arguments. */
  public static void main(String[] args) throws IOException {
    DataType type = DataType.valueOf(args[1]);
    Path folder = Path.of(args[2]);
    Config config = Config.read(folder);
    int[] numbers = Arrays.stream(args).skip(4).mapToInt(Integer::parseInt).toArray();
    int[] rest = Arrays.copyOfRange(numbers, 1, numbers.length);
    try (DeviceStream stream = Device.of(args[0]).newStream();
        Arithmetic math =
            stream.device().isCpu() ? new CpuArithmetic() : new CudaArithmetic(stream, type)) {
      if (args[3].equals("logits")) {
        Llama model = Llama.load(folder, config, math);
        write(logits(model, open(stream, model, type, rest.length), rest, numbers[0]));
      } else {
        Llama model = new Llama(new RandomWeights(math), config, math);
        for (int prompt : rest) {
          time(model, open(stream, model, type, prompt + numbers[0]), prompt, numbers[0]);
        }
      }
    }
  }

  static CachedAttention open(DeviceStream stream, Llama model, DataType type, int capacity) {
    return new CachedAttention(stream, model, capacity, Format.plain(type), Optional.empty());
  }

  /** Returns the logits after each token. The first ones are a prompt, and the rest are decoded. */
  static float[][] logits(Llama model, CachedAttention attention, int[] tokens, int prompt) {
    float[][] logits = new float[tokens.length][model.config().vocabulary()];
    for (int first = 0; first < prompt; first += SelfAttention.MAX_TOKENS) {
      int end = Math.min(first + SelfAttention.MAX_TOKENS, prompt);
      model.forward(Arrays.copyOfRange(tokens, first, end), attention);
      for (int i = first; i < end; i += Llama.MAX_LOGITS) {
        model.logits(i - first, Arrays.copyOfRange(logits, i, Math.min(end, i + Llama.MAX_LOGITS)));
      }
    }
    Runnable decoder = model.decoder(attention);
    for (int i = prompt; i < tokens.length; i++) {
      model.pick(tokens[i]);
      decoder.run();
      model.logits(0, logits[i]);
    }
    return logits;
  }

  private static void write(float[][] logits) throws IOException {
    DataOutputStream out = new DataOutputStream(new BufferedOutputStream(System.out));
    for (float[] row : logits) {
      for (float logit : row) {
        out.writeFloat(logit);
      }
    }
    out.flush();
  }

  /** Prints the fastest round's seconds for the prompt, and for a step with its choice of token. */
  private static void time(Llama model, CachedAttention attention, int prompt, int steps) {
    SplittableRandom random = new SplittableRandom(1);
    Generator generator = new Generator(model, attention, Optional.empty());
    long reading = Long.MAX_VALUE;
    long writing = Long.MAX_VALUE;
    for (int round = 0; round < ROUNDS; round++) {
      int[] tokens = random.ints(prompt, 0, model.config().vocabulary()).toArray();
      Generator.Answer answer = generator.generate(tokens, steps, token -> true);
      reading = Math.min(reading, answer.readingNanos());
      writing = Math.min(writing, answer.writingNanos());
    }
    System.out.println(reading / 1e9 + " " + writing / 1e9 / (steps - 1));
  }

  /** Gains of 1, and matrices that each hold their own copies of one run of random numbers. */
  private static final class RandomWeights implements Weights {
    private static final int LENGTH = 4_000_037;

    private final Tensor run;

    RandomWeights(Arithmetic math) {
      SplittableRandom random = new SplittableRandom(1);
      float[] values = new float[LENGTH];
      for (int i = 0; i < LENGTH; i++) {
        values[i] = (float) (0.02 * random.nextGaussian());
      }
      run = math.stream().tensor(math.type(), LENGTH).copyFrom(values);
    }

    @Override
    public boolean has(String name) {
      return false;
    }

    @Override
    public Tensor take(String name, Tensor into) {
      if (into.rank() == 1) {
        float[] ones = new float[(int) into.elements()];
        Arrays.fill(ones, 1);
        return into.copyFrom(ones);
      }
      Tensor flat = into.reshape(-1);
      for (long first = 0; first < flat.elements(); first += LENGTH) {
        long count = Math.min(LENGTH, flat.elements() - first);
        flat.slice(0, first, first + count).copyFrom(run.slice(0, 0, count));
      }
      return into;
    }
  }
}
