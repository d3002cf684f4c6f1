package org.flashattn;

import java.util.Optional;
import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.flashattn_plan;

/** How a call runs: which kernel it takes, and how much extra memory. Immutable. */
public final class Plan {
  /** A function of the C ABI that validates a call, bound to all but its plan. */
  interface Planner {
    DeviceStream.Function into(flashattn_plan plan);
  }

  private final String kernel;
  private final String fallbackReason;
  private final long workspaceBytes;

  private Plan(flashattn_plan plan) {
    kernel = Native.string(plan.kernel());
    fallbackReason = Native.string(plan.fallback_reason());
    workspaceBytes = plan.workspace_bytes();
  }

  static Plan of(DeviceStream stream, Operands operands, Planner planner) {
    flashattn_plan plan = operands.struct(flashattn_plan.class, flashattn_plan::new);
    plan.size(Loader.sizeof(flashattn_plan.class));
    stream.call(operands, planner.into(plan));
    return new Plan(plan);
  }

  /** {@return the kernel's name and configuration, for people to read} */
  public String kernel() {
    return kernel;
  }

  /** {@return whether the call takes a tuned kernel rather than the slower, general one} */
  public boolean isTuned() {
    return fallbackReason.isEmpty();
  }

  /** {@return why the call takes the general kernel, or nothing if it takes a tuned one} */
  public Optional<String> fallbackReason() {
    return isTuned() ? Optional.empty() : Optional.of(fallbackReason);
  }

  /** {@return the bytes of workspace that the call needs beside its inputs and outputs} */
  public long workspaceBytes() {
    return workspaceBytes;
  }

  /** {@return the kernel, followed by the reason if it is the general one} */
  @Override
  public String toString() {
    return isTuned() ? kernel : kernel + " (" + fallbackReason + ")";
  }
}
