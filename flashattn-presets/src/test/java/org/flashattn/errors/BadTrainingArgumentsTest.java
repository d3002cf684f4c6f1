package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Expect.nullArgument;

import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.AfterEach;

/** Bad tables, extra outputs and gradients are refused by name, and nothing leaks. */
class BadTrainingArgumentsTest {
  private final Attention attention = Attention.causal();
  private DeviceStream stream;
  private Tensor q;
  private Tensor k;
  private AttentionInputs inputs;
  private AttentionResult result;
  private AttentionResult gradient;

  private void open(Target target) {
    stream = target.open();
    q = stream.tensor(BF16, 2, 8, 4, 64);
    k = stream.tensor(BF16, 2, 9, 2, 64);
    inputs = AttentionInputs.of(q, k, k);
    result = AttentionResult.of(like(q), perRow());
    gradient = AttentionResult.of(like(q));
  }

  @AfterEach
  void close() {
    stream.close();
  }

  @OnEveryDevice
  void options(Target target) {
    open(target);
    for (int size : new int[] {0, -1}) {
      refused(() -> attention.chunk(size).forward(stream, inputs), "chunk is " + size);
    }
    for (double share : new double[] {-0.1, 1, Double.NaN}) {
      refused(() -> attention.dropout(share, 1, 0).forward(stream, inputs), "dropout is");
      refused(
          () -> attention.dropout(share, 1, 0).backward(stream, inputs, result, gradient),
          "dropout is");
    }
  }

  @OnEveryDevice
  void tables(Target target) {
    open(target);
    bothRefuse(inputs.bias(stream.tensor(FP16, 2, 4, 8, 9)), "bias has type fp16", "bf16", "fp32");
    bothRefuse(inputs.mask(stream.tensor(DataType.UINT8, 2, 4, 8, 9)), "mask has type", "bool");
    long[][] shapes = {
      {8, 9}, {3, 4, 8, 9}, {2, 2, 8, 9}, {2, 4, 9, 9}, {2, 4, 8, 8}, {2, 4, 8, 10}
    };
    for (long[] shape : shapes) {
      bothRefuse(inputs.bias(stream.tensor(FP32, shape)), "bias has shape");
      bothRefuse(inputs.mask(stream.tensor(BOOL, shape)), "mask has shape");
    }
    Tensor flags = stream.tensor(BOOL, k.shape());
    bothRefuse(AttentionInputs.of(q, flags, flags), "k has type bool");
  }

  @OnEveryDevice
  void extraOutputs(Target target) {
    open(target);
    Tensor row = perRow();
    Tensor probs = stream.tensor(BF16, 2, 4, 8, 9);
    refusedResult(result.withStatistics(row, row), "row_", "overlaps");
    refusedResult(result.withStatistics(result.lse(), row), "lse", "overlaps");
    refusedResult(result.withStatistics(row, stream.tensor(BF16, 2, 8, 4)), "row_sum has type");
    refusedResult(result.withStatistics(perRow().transpose(1, 2), row), "row_max has shape");
    refusedResult(result.withProbabilities(probs.slice(0, 0, 1)), "probs has shape [1, 4, 8, 9]");
    refusedResult(result.withProbabilities(stream.tensor(FP32, probs.shape())), "probs has type");
    refused(() -> attention.forward(stream, inputs, gradient.withProbabilities(probs)), "lse");
    AttentionResult into = result.withProbabilities(probs);
    refused(() -> attention.forward(stream, inputs.bias(probs), into), "probs overlaps bias");
    badState(result::rowMax, "no");
    badState(result::probabilities, "no");
  }

  @OnEveryDevice
  void cachesHaveNoGradient(Target target) {
    open(target);
    Tensor table = stream.tensor(INT32, 2, 1);
    refusedBackward(
        inputs.keyLengths(stream.tensor(INT32, 2)).pageTable(table),
        result,
        gradient,
        "page_table");
    Tensor bytes = stream.tensor(DataType.INT8, k.shape());
    refusedBackward(AttentionInputs.of(q, bytes, k), result, gradient, "k has type int8");
    refusedBackward(AttentionInputs.of(q, k, bytes), result, gradient, "v has type int8");
    Quantization scale = Quantization.of(stream.tensor(FP32, 1, 1, 1, 1));
    refusedBackward(inputs.keyQuantization(scale), result, gradient, "k_scale");
  }

  @OnEveryDevice
  void theResultAndItsGradient(Target target) {
    open(target);
    refusedBackward(inputs, AttentionResult.of(result.output()), gradient, "lse");
    refusedBackward(inputs, AttentionResult.of(k, result.lse()), gradient, "out has shape");
    refusedGradient(AttentionResult.of(k), "d_out has shape [2, 9, 2, 64]");
    refusedGradient(AttentionResult.of(stream.tensor(FP32, q.shape())), "d_out has type fp32");
    refusedGradient(AttentionResult.of(q, perRow().transpose(1, 2)), "d_lse has shape");
    refusedGradient(AttentionResult.of(q, stream.tensor(BF16, 2, 8, 4)), "d_lse has type bf16");
    refusedGradient(gradient.withStatistics(perRow(), perRow()), "statistics");
    refusedGradient(result.withProbabilities(stream.tensor(BF16, 2, 4, 8, 9)), "probabilities");
  }

  @OnEveryDevice
  void gradients(Target target) {
    open(target);
    Tensor dq = like(q);
    Tensor dk = like(k);
    Tensor dv = like(k);
    refusedInto(AttentionGradients.of(dk, like(k), dv), "dq has shape [2, 9, 2, 64]");
    refusedInto(AttentionGradients.of(dq, like(q), dv), "dk has shape [2, 8, 4, 64]");
    refusedInto(AttentionGradients.of(dq, dk, stream.tensor(FP32, k.shape())), "dv has type fp32");
    refusedInto(AttentionGradients.of(q, dk, dv), "dq overlaps q");
    refusedInto(AttentionGradients.of(gradient.output(), dk, dv), "dq overlaps d_out");
    refusedInto(AttentionGradients.of(result.output(), dk, dv), "dq overlaps out");
    refusedInto(AttentionGradients.of(dq, dk, dk), "dk", "dv", "overlaps");
    Tensor shared = dk.slice(0, 0, 1).broadcast(k.shape());
    refusedInto(AttentionGradients.of(dq, shared, dv), "dk has", "overlap");
    refusedInto(AttentionGradients.of(dq, dk, dv).withSinks(stream.tensor(FP32, 4)), "d_sinks");
    inputs = inputs.sinks(stream.tensor(FP32, 4));
    refusedInto(
        AttentionGradients.of(dq, dk, dv).withSinks(stream.tensor(FP32, 2)), "d_sinks has shape");
  }

  @OnEveryDevice
  void closedTensors(Target target) {
    open(target);
    AttentionGradients into = AttentionGradients.of(like(q), like(k), like(k));
    PreparedCall call = attention.prepareBackward(stream, inputs, result, gradient, into);
    gradient.close();
    closed(call::run, "d_out", "closed");
    closed(() -> attention.backward(stream, inputs, result, gradient), "d_out", "closed");
  }

  @OnEveryDevice
  void nulls(Target target) {
    open(target);
    nullArgument(() -> inputs.bias(null), "bias");
    nullArgument(() -> inputs.mask(null), "mask");
    nullArgument(() -> AttentionGradients.of(q, null, k), "dk");
    nullArgument(() -> attention.forward(stream, inputs, null), "into");
    nullArgument(() -> attention.backward(stream, inputs, null, gradient), "result");
    nullArgument(() -> attention.backward(stream, inputs, result, null), "resultGradient");
    nullArgument(() -> attention.prepareBackward(stream, inputs, result, gradient, null), "into");
  }

  private Tensor like(Tensor tensor) {
    return stream.tensor(tensor.type(), tensor.shape());
  }

  private Tensor perRow() {
    return stream.tensor(FP32, 2, 8, 4);
  }

  private void bothRefuse(AttentionInputs bad, String... parts) {
    refused(() -> attention.forward(stream, bad), parts);
    refusedBackward(bad, result, gradient, parts);
  }

  private void refusedResult(AttentionResult into, String... parts) {
    refused(() -> attention.forward(stream, inputs, into), parts);
  }

  private void refusedGradient(AttentionResult bad, String... parts) {
    refusedBackward(inputs, result, bad, parts);
  }

  private void refusedBackward(
      AttentionInputs in, AttentionResult out, AttentionResult outGradient, String... parts) {
    refused(() -> attention.explainBackward(stream, in, out, outGradient), parts);
    refused(() -> attention.backward(stream, in, out, outGradient), parts);
  }

  private void refusedInto(AttentionGradients into, String... parts) {
    refused(() -> attention.backward(stream, inputs, result, gradient, into), parts);
    refused(() -> attention.prepareBackward(stream, inputs, result, gradient, into), parts);
  }

  private void refused(ThrowingCallable call, String... parts) {
    long before = stream.allocatedBytes();
    badArgument(call, parts);
    assertThat(stream.allocatedBytes()).isEqualTo(before);
  }
}
