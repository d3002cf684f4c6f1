package org.flashattn.samples.examples.generate;

import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** fp32 on the CPU: OpenBLAS for the products, and plain loops for the rest. */
final class CpuArithmetic implements Arithmetic {
  private final DeviceStream stream = Device.cpu().newStream();
  private final Blas blas = new Blas();

  @Override
  public DeviceStream stream() {
    return stream;
  }

  @Override
  public DataType type() {
    return DataType.FP32;
  }

  @Override
  public void embed(Tensor tokens, Tensor table, Tensor y) {
    int[] rows = tokens.toIntArray();
    for (int i = 0; i < rows.length; i++) {
      y.select(0, i).copyFrom(table.select(0, Math.max(rows[i], 0)));
    }
  }

  @Override
  public void multiply(Tensor x, Tensor weight, float keep, Tensor y) {
    blas.multiply(x, weight, keep, y);
  }

  @Override
  public void add(Tensor bias, Tensor y) {
    float[] terms = bias.toFloatArray();
    float[] sums = y.toFloatArray();
    for (int start = 0; start < sums.length; start += terms.length) {
      for (int i = 0; i < terms.length; i++) {
        sums[start + i] += terms[i];
      }
    }
    y.copyFrom(sums);
  }

  @Override
  public void normalise(Tensor x, Tensor gain, double epsilon, Tensor y) {
    float[] gains = gain.toFloatArray();
    float[] values = x.toFloatArray();
    for (int start = 0; start < values.length; start += gains.length) {
      double squares = 0;
      for (int i = 0; i < gains.length; i++) {
        squares += (double) values[start + i] * values[start + i];
      }
      float scale = (float) (1 / Math.sqrt(squares / gains.length + epsilon));
      for (int i = 0; i < gains.length; i++) {
        values[start + i] = values[start + i] * scale * gains[i];
      }
    }
    y.copyFrom(values);
  }

  @Override
  public void gate(Tensor x, Tensor y) {
    long half = y.size(1);
    float[] gates = x.slice(1, 0, half).toFloatArray();
    float[] values = x.slice(1, half, 2 * half).toFloatArray();
    for (int i = 0; i < values.length; i++) {
      values[i] *= gates[i] / (1 + (float) Math.exp(-gates[i]));
    }
    y.copyFrom(values);
  }

  @Override
  public void likeliest(Tensor logits, Tensor token) {
    token.copyFrom(new int[] {Logits.likeliest(logits.toFloatArray())});
  }

  @Override
  public Runnable record(Runnable work) {
    return work;
  }

  @Override
  public void close() {
    stream.close();
  }

  @Override
  public String toString() {
    return "fp32 on the CPU";
  }
}
