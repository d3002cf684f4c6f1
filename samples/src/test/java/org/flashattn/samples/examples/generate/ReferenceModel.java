package org.flashattn.samples.examples.generate;

import static org.flashattn.samples.examples.generate.TinyCheckpoint.EPSILON;
import static org.flashattn.samples.examples.generate.TinyCheckpoint.HEAD_SIZE;
import static org.flashattn.samples.examples.generate.TinyCheckpoint.KEY_HEADS;
import static org.flashattn.samples.examples.generate.TinyCheckpoint.LAYERS;
import static org.flashattn.samples.examples.generate.TinyCheckpoint.QUERY_HEADS;
import static org.flashattn.samples.examples.generate.TinyCheckpoint.THETA;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.function.DoubleUnaryOperator;
import java.util.function.IntFunction;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.RowSoftmax;
import org.flashattn.testkit.Rows;

/** A tiny checkpoint's model in plain fp64, a token at a time. */
final class ReferenceModel {
  int[] windows = {Integer.MAX_VALUE, Integer.MAX_VALUE};
  DoubleUnaryOperator frequencyScaling = frequency -> frequency;

  private final Map<String, float[][]> tensors;
  private final List<Past> past = new ArrayList<>();

  ReferenceModel(TinyCheckpoint checkpoint) {
    tensors = checkpoint.tensors;
  }

  double perplexity(byte[] text, int restartEvery) {
    double sum = 0;
    for (int i = 0; i + 1 < text.length; i++) {
      if (i % restartEvery == 0) {
        past.clear();
      }
      sum += Math.log(next(Byte.toUnsignedInt(text[i]))[Byte.toUnsignedInt(text[i + 1])]);
    }
    return Math.exp(-sum / (text.length - 1));
  }

  /** Reads a token, and returns the probabilities of the next. */
  double[] next(int token) {
    float[] embedding = tensors.get("model.embed_tokens.weight")[token];
    double[] x = vector(embedding.length, i -> embedding[i]);
    Past now = new Past();
    past.add(now);
    for (int layer = 0; layer < LAYERS; layer++) {
      String name = "model.layers." + layer + ".";
      double[] h = norm(name + "input_layernorm", x);
      now.keys[layer] = rotate(heads(name + "self_attn.k", h));
      now.values[layer] = linear(name + "self_attn.v_proj", h);
      double[] mixed = attend(layer, rotate(heads(name + "self_attn.q", h)));
      x = sum(x, linear(name + "self_attn.o_proj", mixed));
      h = norm(name + "post_attention_layernorm", x);
      double[] gate = linear(name + "mlp.gate_proj", h);
      double[] up = linear(name + "mlp.up_proj", h);
      h = vector(up.length, i -> up[i] * gate[i] / (1 + Math.exp(-gate[i])));
      x = sum(x, linear(name + "mlp.down_proj", h));
    }
    String head = tensors.containsKey("lm_head.weight") ? "lm_head" : "model.embed_tokens";
    return RowSoftmax.of(linear(head, norm("model.norm", x))).probabilities();
  }

  private double[] attend(int layer, double[] q) {
    List<Past> seen = past.subList(Math.max(0, past.size() - windows[layer]), past.size());
    double[] out = new double[q.length];
    for (int head = 0; head < QUERY_HEADS; head++) {
      int at = head * HEAD_SIZE;
      int from = head / (QUERY_HEADS / KEY_HEADS) * HEAD_SIZE;
      double[] query = Arrays.copyOfRange(q, at, at + HEAD_SIZE);
      Rows keys = head(from, j -> seen.get(j).keys[layer]);
      Rows values = head(from, j -> seen.get(j).values[layer]);
      AttentionRow row = new Query(query, keys, KeyRange.all(seen.size())).attend();
      System.arraycopy(row.output(values).value(), 0, out, at, HEAD_SIZE);
    }
    return out;
  }

  private static Rows head(int firstChannel, IntFunction<double[]> token) {
    return Rows.computed(
        HEAD_SIZE, j -> Arrays.copyOfRange(token.apply(j), firstChannel, firstChannel + HEAD_SIZE));
  }

  private double[] heads(String name, double[] h) {
    double[] x = linear(name + "_proj", h);
    if (tensors.containsKey(name + "_norm.weight")) {
      for (int at = 0; at < x.length; at += HEAD_SIZE) {
        double[] head = norm(name + "_norm", Arrays.copyOfRange(x, at, at + HEAD_SIZE));
        System.arraycopy(head, 0, x, at, HEAD_SIZE);
      }
    }
    return x;
  }

  private double[] rotate(double[] x) {
    int half = HEAD_SIZE / 2;
    return vector(
        x.length,
        i -> {
          double frequency = Math.pow(THETA, -2.0 * (i % half) / HEAD_SIZE);
          double angle = (past.size() - 1) * frequencyScaling.applyAsDouble(frequency);
          double partner = i % HEAD_SIZE < half ? -x[i + half] : x[i - half];
          return x[i] * Math.cos(angle) + partner * Math.sin(angle);
        });
  }

  private double[] linear(String name, double[] x) {
    float[][] weight = tensors.get(name + ".weight");
    float[] bias = tensors.getOrDefault(name + ".bias", new float[1][weight.length])[0];
    return vector(weight.length, row -> bias[row] + total(x.length, i -> weight[row][i] * x[i]));
  }

  private double[] norm(String name, double[] x) {
    double rms = Math.sqrt(total(x.length, i -> x[i] * x[i]) / x.length + EPSILON);
    return vector(x.length, i -> x[i] / rms * tensors.get(name + ".weight")[0][i]);
  }

  private static double[] sum(double[] a, double[] b) {
    return vector(a.length, i -> a[i] + b[i]);
  }

  private static double total(int length, IntToDoubleFunction term) {
    return IntStream.range(0, length).mapToDouble(term).sum();
  }

  private static double[] vector(int length, IntToDoubleFunction element) {
    return IntStream.range(0, length).mapToDouble(element).toArray();
  }

  private static final class Past {
    final double[][] keys = new double[LAYERS][];
    final double[][] values = new double[LAYERS][];
  }
}
