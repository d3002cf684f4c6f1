package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.nullArgument;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceOutOfMemoryException;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;

/** What the host can see is refused by name, before anything runs, and nothing leaks. */
class BadArgumentsTest {
  private DeviceStream stream;
  private Tensor q;
  private Tensor k;

  private void open(Target target) {
    stream = target.open();
    q = stream.tensor(BF16, 2, 8, 4, 64);
    k = stream.tensor(BF16, 2, 9, 2, 64);
  }

  @AfterEach
  void close() {
    stream.close();
  }

  @OnEveryDevice
  void shapes(Target target) {
    open(target);
    refused(AttentionInputs.of(q.select(0, 0), k, k), "q has shape [8, 4, 64]", "cu_q");
    refused(AttentionInputs.of(stream.tensor(BF16), k, k), "q has shape []");
    refused(AttentionInputs.of(q, k, stream.tensor(BF16)), "v has shape []");
    refused(AttentionInputs.of(q, k.slice(0, 0, 1), k), "k has a batch of 1", "expected 2");
    refused(AttentionInputs.of(q, k, k.slice(1, 0, 5)), "v has shape [2, 5, 2, 64]");
    refused(AttentionInputs.of(q, k.slice(3, 0, 32), k), "k has shape", "head size");
    refused(AttentionInputs.of(q.slice(2, 0, 3), k, k), "q has 3 heads", "2 heads");
    refused(AttentionInputs.of(q, k.slice(2, 0, 0), k.slice(2, 0, 0)), "k has shape", "heads");
    refused(AttentionInputs.of(q, k, k.slice(3, 0, 0)), "v has shape", "1 to 576");
    refused(AttentionInputs.of(q, k, stream.tensor(BF16, 2, 9, 2, 577)), "577", "1 to 576");
    Tensor endless = k.slice(1, 0, 1).broadcast(2, 1L << 32, 2, 64);
    refused(AttentionInputs.of(q, endless, endless), "k has shape", "4294967296");
  }

  @OnEveryDevice
  void types(Target target) {
    open(target);
    refused(AttentionInputs.of(q, stream.tensor(FP16, k.shape()), k), "k has type fp16", "bf16");
    refused(AttentionInputs.of(q, k, stream.tensor(FP32, k.shape())), "v has type fp32", "bf16");
    Tensor ints = stream.tensor(INT32, k.shape());
    refused(AttentionInputs.of(ints, ints, ints), "q has type int32");
  }

  @OnEveryDevice
  void offsetsAndLengths(Target target) {
    open(target);
    AttentionInputs dense = AttentionInputs.of(q, k, k);
    AttentionInputs ragged = AttentionInputs.of(q.select(0, 0), k.select(0, 0), k.select(0, 0));
    Tensor two = stream.tensor(INT32, 2);
    Tensor three = stream.tensor(INT32, 3);
    refused(dense.queryOffsets(three), "q has shape", "rank 3");
    refused(dense.keyLengths(three), "k_len has shape [3]", "[2]");
    refused(dense.keyLengths(stream.tensor(FP32, 2)), "k_len has type fp32", "int32");
    refused(dense.queryLengths(three), "q_len has shape [3]");
    refused(ragged.queryOffsets(three).keyOffsets(three).queryLengths(two), "q_len", "cu_q");
    refused(ragged.queryOffsets(three), "k has shape", "cu_k");
    refused(ragged.queryOffsets(three).keyOffsets(two), "cu_k has a batch of 1", "cu_q");
    refused(ragged.queryOffsets(three.slice(0, 0, 0)).keyOffsets(three), "cu_q has shape [0]");
    refused(ragged.queryOffsets(three).keyOffsets(three).keyLengths(two), "k_len", "cu_k");
  }

  @OnEveryDevice
  void options(Target target) {
    open(target);
    AttentionInputs inputs = AttentionInputs.of(q, k, k);
    refused(Attention.full().scale(Double.NaN), inputs, "scale is", "finite");
    refused(Attention.full().scale(Double.NEGATIVE_INFINITY), inputs, "scale is -inf");
    refused(Attention.full().scale(1e300), inputs, "scale is 1e+300");
    refused(Attention.full().windowLeft(-1), inputs, "window_left is -1");
    refused(Attention.causal().windowRight(-2), inputs, "window_right is -2");
    refused(Attention.causal().diagonal(Long.MIN_VALUE), inputs, "diagonal is " + Long.MIN_VALUE);
  }

  @OnEveryDevice
  void outputs(Target target) {
    open(target);
    Tensor out = stream.tensor(BF16, q.shape());
    Tensor lse = stream.tensor(FP32, 2, 8, 4);
    refused(AttentionResult.of(stream.tensor(FP32, q.shape())), "out has type fp32", "bf16");
    refused(AttentionResult.of(out.transpose(1, 2)), "out has shape [2, 4, 8, 64]");
    refused(AttentionResult.of(q), "out overlaps q");
    refused(AttentionResult.of(out.slice(0, 0, 1).broadcast(q.shape())), "out has", "overlap");
    refused(AttentionResult.of(out, lse.transpose(1, 2)), "lse has shape [2, 4, 8]");
    refused(AttentionResult.of(out, stream.tensor(BF16, 2, 8, 4)), "lse has type bf16", "fp32");
    Expect.badState(() -> AttentionResult.of(out).lse(), "no lse");
  }

  @OnEveryDevice
  void nulls(Target target) {
    open(target);
    AttentionInputs inputs = AttentionInputs.of(q, k, k);
    nullArgument(() -> Attention.full().forward(null, q, k, k), "stream");
    nullArgument(() -> Attention.full().forward(stream, q, null, k), "k");
    nullArgument(() -> Attention.full().explain(stream, null), "inputs");
    nullArgument(() -> Attention.full().prepare(stream, inputs, null), "into");
    nullArgument(() -> inputs.keyLengths(null), "k_len");
    nullArgument(() -> AttentionResult.of(null), "output");
    nullArgument(() -> AttentionResult.of(q, null), "lse");
    nullArgument(() -> stream.tensor(null, 1), "type");
    nullArgument(() -> stream.tensor(BF16, (long[]) null), "shape");
    nullArgument(() -> q.strided(new long[0], null), "strides");
    nullArgument(() -> q.copyFrom((float[]) null), "values");
    nullArgument(() -> q.copyFrom((Tensor) null), "source");
    nullArgument(() -> q.copyTo(null), "buffer");
  }

  @OnEveryDevice
  void impossibleTensors(Target target) {
    open(target);
    badArgument(() -> stream.tensor(BF16, 3, -1), "shape is [3, -1]", "negative");
    badArgument(() -> stream.tensor(BF16, 1L << 32, 1L << 32), "shape is", "2^56");
    badArgument(() -> stream.tensor(FP32, Long.MAX_VALUE), "shape is", "2^56");
    badArgument(() -> stream.tensor(FP32, 0, 1L << 62, 4), "shape is", "2^56");
    badArgument(() -> stream.tensor(BF16, new long[9]), "at most 8 axes");
  }

  @OnEveryGpu
  void tensorsOnAnotherDevice(Target target) {
    open(target);
    try (DeviceStream cpu = Device.cpu().newStream()) {
      String gpu = target.device().toString();
      refused(AttentionInputs.of(q, cpu.tensor(BF16, k.shape()), k), "k is on cpu", gpu);
      refused(AttentionInputs.of(q, k, k).keyLengths(cpu.tensor(INT32, 2)), "k_len is on cpu");
      refused(AttentionResult.of(cpu.tensor(BF16, q.shape())), "out is on cpu", gpu);
      badArgument(() -> Attention.full().forward(cpu, q, k, k), "q is on " + gpu, "cpu");
    }
  }

  @OnEveryDevice
  @Tag("driver-errors")
  @Tag("kernels")
  void outOfMemoryLeaksNothingAndLeavesTheStreamUsable(Target target) {
    open(target);
    long before = stream.allocatedBytes();
    // An output beyond the address space, which a CPU may overcommit, or of 512 GiB on a GPU.
    long tokens = target.device().isCpu() ? 1 << 29 : 1 << 17;
    Tensor vast = q.slice(1, 0, 1).slice(2, 0, 1).broadcast(2, tokens, 1 << 14, 64);

    Expect.thrown(DeviceOutOfMemoryException.class, () -> stream.tensor(FP32, 1L << 55), "bytes");
    Expect.thrown(
        DeviceOutOfMemoryException.class,
        () -> Attention.full().forward(stream, vast, k, k),
        "bytes");

    assertThat(stream.allocatedBytes()).isEqualTo(before);
    new Rig(stream, Problem.dense(1, 5, 5)).runAndVerify();
  }

  private void refused(AttentionInputs inputs, String... parts) {
    refused(Attention.causal(), inputs, parts);
  }

  private void refused(Attention attention, AttentionInputs inputs, String... parts) {
    long before = stream.allocatedBytes();
    badArgument(() -> attention.explain(stream, inputs), parts);
    badArgument(() -> attention.forward(stream, inputs), parts);
    assertThat(stream.allocatedBytes()).isEqualTo(before);
  }

  private void refused(AttentionResult into, String... parts) {
    long before = stream.allocatedBytes();
    badArgument(() -> Attention.full().prepare(stream, AttentionInputs.of(q, k, k), into), parts);
    assertThat(stream.allocatedBytes()).isEqualTo(before);
  }
}
