package org.flashattn.training;

import static org.bytedeco.pytorch.global.torch.empty_like;

import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Deque;
import java.util.List;
import java.util.function.Consumer;
import org.bytedeco.pytorch.BoolOptional;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.training.TorchBridge.Loan;

/**
 * Joins flashattn to PyTorch's autograd, for one forward and one backward pass.
 *
 * <p>Java cannot define an autograd function, so the tape cuts the graph: attention's output is a
 * new leaf. {@link #backward} goes through the cuts from the last to the first, and resumes
 * autograd below each. A leaf's gradient is whole by then, since whatever used it came later.
 *
 * <p>The tensors given and returned must stay open until then, so use one {@code PointerScope} for
 * both passes.
 */
public final class AttentionTape {
  /** A leaf, and what passes its gradient on to the graph below. */
  private record Cut(Tensor leaf, Consumer<Tensor> resume) {}

  private final TorchBridge bridge;
  private final Deque<Cut> cuts = new ArrayDeque<>();
  private boolean spent;

  /** Starts an empty tape. */
  public AttentionTape(TorchBridge bridge) {
    this.bridge = bridge;
  }

  /**
   * Runs attention on PyTorch's tensors where they lie, whatever their strides.
   *
   * @param q [B, Sq, Hq, D]
   * @param k [B, Sk, Hk, D]
   * @param v [B, Sk, Hk, Dv]
   * @return [B, Sq, Hq, Dv]
   */
  public Tensor attend(Attention attention, Tensor q, Tensor k, Tensor v) {
    requireUnspent();
    if (q.dim() != 4 || v.dim() != 4) {
      throw new IllegalArgumentException(
          "q is %s and v is %s; expected 4 axes each"
              .formatted(Arrays.toString(q.shape()), Arrays.toString(v.shape())));
    }
    TensorOptions fp32 = q.options().dtype(new ScalarTypeOptional(torch.ScalarType.Float));
    Tensor out = q.new_empty(q.size(0), q.size(1), q.size(2), v.size(3));
    Tensor lse = q.new_empty(new long[] {q.size(0), q.size(1), q.size(2)}, fp32);
    Call call = new Call(q, k, v, out, lse);
    try (Loan loan = bridge.loanFor(q)) {
      attention.forward(loan.stream(), call.inputs(loan), call.result(loan));
    }
    if (needsGradient(q) || needsGradient(k) || needsGradient(v)) {
      List<Long> versions = call.versions();
      record(out, dOut -> differentiate(attention, call, versions, dOut));
    }
    return out;
  }

  /**
   * {@return x, cut from the graph until {@link #backward}} Cut the residual stream before each
   * layer. That changes no gradient, but without it autograd would run through all earlier layers
   * again after each attention.
   */
  public Tensor cut(Tensor x) {
    requireUnspent();
    if (!needsGradient(x)) {
      return x;
    }
    Tensor leaf = x.detach();
    record(leaf, gradient -> resume(List.of(x), List.of(gradient)));
    return leaf;
  }

  /**
   * Adds the loss's gradients to the parameters' {@code grad()}. Call it in place of {@code
   * loss.backward()}, which would stop at the cuts without a warning.
   */
  public void backward(Tensor loss) {
    requireUnspent();
    spent = true;
    loss.backward(new Tensor(), keepGraph(), /* create_graph= */ false, null);
    while (!cuts.isEmpty()) {
      Cut cut = cuts.pop();
      Tensor gradient = cut.leaf().grad();
      if (gradient.defined()) {
        cut.resume().accept(gradient);
      }
    }
  }

  private void record(Tensor leaf, Consumer<Tensor> resume) {
    leaf.requires_grad_(true);
    cuts.push(new Cut(leaf, resume));
  }

  private void differentiate(Attention attention, Call call, List<Long> versions, Tensor dOut) {
    if (!call.versions().equals(versions)) {
      throw new IllegalStateException(
          "q, k, v or out was changed in place after attend; expected them as they were");
    }
    Tensor dq = empty_like(call.q());
    Tensor dk = empty_like(call.k());
    Tensor dv = empty_like(call.v());
    try (Loan loan = bridge.loanFor(dOut)) {
      attention.backward(
          loan.stream(),
          call.inputs(loan),
          call.result(loan),
          AttentionResult.of(loan.borrow("d_out", dOut)),
          AttentionGradients.of(
              loan.borrow("dq", dq), loan.borrow("dk", dk), loan.borrow("dv", dv)));
    }
    resume(List.of(call.q(), call.k(), call.v()), List.of(dq, dk, dv));
  }

  private static void resume(List<Tensor> tensors, List<Tensor> gradients) {
    try (TensorVector roots = new TensorVector();
        TensorVector seeds = new TensorVector()) {
      for (int i = 0; i < tensors.size(); i++) {
        if (tensors.get(i).requires_grad()) {
          roots.push_back(tensors.get(i));
          seeds.push_back(gradients.get(i));
        }
      }
      torch.backward(roots, seeds, keepGraph(), /* create_graph= */ false, new TensorVector());
    }
  }

  /** A later pass may share nodes with this one. The graph is freed with its tensors. */
  private static BoolOptional keepGraph() {
    return new BoolOptional(true);
  }

  private static boolean needsGradient(Tensor tensor) {
    return GradMode.is_enabled() && tensor.requires_grad();
  }

  private void requireUnspent() {
    if (spent) {
      throw new IllegalStateException("backward has run; expected a new tape for each pass");
    }
  }

  /** The tensors of a forward call, which backward reads again. */
  private record Call(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse) {
    AttentionInputs inputs(Loan loan) {
      return AttentionInputs.of(loan.borrow("q", q), loan.borrow("k", k), loan.borrow("v", v));
    }

    AttentionResult result(Loan loan) {
      return AttentionResult.of(loan.borrow("out", out), loan.borrow("lse", lse));
    }

    /** PyTorch counts each tensor's changes in place. */
    List<Long> versions() {
      return List.of(q._version(), k._version(), v._version(), out._version());
    }
  }
}
