package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.AttentionInputs.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;

/** The arguments of one attention call, in the form that the C ABI takes. Used once. */
final class AttentionCall {
  private final DeviceStream stream;
  private final AttentionInputs inputs;
  private final Operands operands = new Operands();
  private final flashattn_attention_args args;

  AttentionCall(DeviceStream stream, Attention attention, AttentionInputs inputs) {
    this.stream = requireNonNull(stream, "stream is null");
    this.inputs = requireNonNull(inputs, "inputs is null");
    args = operands.struct(flashattn_attention_args.class, flashattn_attention_args::new);
    args.size(Loader.sizeof(flashattn_attention_args.class));
    attention.describe(args);
    inputs.describe(args, operands);
  }

  /** Validates the call. */
  Plan plan() {
    return Plan.of(
        stream,
        operands,
        plan -> (peer, error) -> FlashAttn.flashattn_attention_plan(peer, args, plan, error));
  }

  PreparedCall prepare(AttentionResult into) {
    requireNonNull(into, "into is null").describe(args, operands);
    Plan plan = plan();
    Storage workspace = stream.allocate(plan.workspaceBytes());
    return new PreparedCall(operands, launch(workspace), workspace, plan);
  }

  /** Allocates the outputs and queues the call. */
  AttentionResult forward() {
    return stream.exclusively(
        () -> {
          Plan plan = plan();
          Layout queries = inputs.get(Slot.Q).layout();
          long[] shape = queries.shape();
          shape[shape.length - 1] = inputs.get(Slot.V).size(-1);
          Tensor output = stream.tensor(inputs.get(Slot.Q).type(), shape);
          Tensor lse = null;
          try {
            lse = stream.tensor(DataType.FP32, queries.select(-1, 0).shape());
            AttentionResult result = AttentionResult.of(output, lse);
            result.describe(args, operands);
            stream.call(operands, launch(stream.sharedWorkspace(plan.workspaceBytes())));
            return result;
          } catch (RuntimeException | Error e) {
            discard(e, output, lse);
            throw e;
          }
        });
  }

  private static void discard(Throwable cause, Tensor... tensors) {
    for (Tensor tensor : tensors) {
      try {
        if (tensor != null) {
          tensor.close();
        }
      } catch (RuntimeException e) {
        cause.addSuppressed(e);
      }
    }
  }

  private DeviceStream.Function launch(Storage workspace) {
    Pointer memory = Native.pointer(workspace.region().address());
    long bytes = workspace.region().bytes();
    return (peer, error) -> FlashAttn.flashattn_attention(peer, args, memory, bytes, error);
  }
}
