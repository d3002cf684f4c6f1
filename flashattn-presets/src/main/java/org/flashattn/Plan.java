package org.flashattn;

import java.util.Optional;
import org.flashattn.peer.flashattn_plan;

/** How a call runs: which kernel it takes, and how much extra memory. Immutable. */
public final class Plan {
  private final String kernel;
  private final String fallbackReason;
  private final long workspaceBytes;

  Plan(flashattn_plan plan) {
    kernel = Native.string(plan.kernel());
    fallbackReason = Native.string(plan.fallback_reason());
    workspaceBytes = plan.workspace_bytes();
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
