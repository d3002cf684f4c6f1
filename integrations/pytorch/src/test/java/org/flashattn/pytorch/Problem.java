package org.flashattn.pytorch;

import static org.bytedeco.pytorch.global.torch.randn;
import static org.bytedeco.pytorch.global.torch.scaled_dot_product_attention;

import java.util.List;
import org.bytedeco.pytorch.DoubleOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** The arguments of one call of PyTorch's attention. */
final class Problem {
  final Tensor q;
  final Tensor k;
  final Tensor v;
  private Tensor mask;
  private double dropout;
  private boolean causal;
  private Double scale;
  private boolean grouped;

  Problem(Tensor q, Tensor k, Tensor v) {
    this.q = q;
    this.k = k;
    this.v = v;
  }

  /** Two sequences with 4 heads of 32. */
  static Problem of(int queries, int keys) {
    return new Problem(randn(2, 4, queries, 32), randn(2, 4, keys, 32), randn(2, 4, keys, 32));
  }

  Problem mask(Tensor mask) {
    this.mask = mask;
    return this;
  }

  Problem dropout(double share) {
    dropout = share;
    return this;
  }

  Problem causal() {
    causal = true;
    return this;
  }

  Problem scale(double scale) {
    this.scale = scale;
    return this;
  }

  Problem grouped() {
    grouped = true;
    return this;
  }

  /** The same in another type, with new leaves. */
  Problem as(ScalarType type) {
    Problem other = new Problem(leaf(q, type), leaf(k, type), leaf(v, type));
    other.mask = mask != null && mask.is_floating_point() ? mask.to(type) : mask;
    other.dropout = dropout;
    other.causal = causal;
    other.scale = scale;
    other.grouped = grouped;
    return other;
  }

  Tensor attend() {
    return scaled_dot_product_attention(
        q,
        k,
        v,
        mask == null ? new TensorOptional() : new TensorOptional(mask),
        dropout,
        causal,
        scale == null ? new DoubleOptional() : new DoubleOptional(scale),
        grouped);
  }

  /** The output, and the gradients of q, k and v. */
  List<Tensor> bothPasses() {
    return backward(attend());
  }

  List<Tensor> backward(Tensor out) {
    out.sin().sum().backward();
    return List.of(out, q.grad(), k.grad(), v.grad());
  }

  private static Tensor leaf(Tensor tensor, ScalarType type) {
    return tensor.detach().to(type).requires_grad_(true);
  }
}
