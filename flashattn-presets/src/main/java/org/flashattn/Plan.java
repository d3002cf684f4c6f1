package org.flashattn;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import java.util.stream.Stream;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_plan;

/** How a call runs: which kernel it takes, and how much extra memory. Immutable. */
public final class Plan {
  private final String kernel;
  private final List<KernelId> kernelIds;
  private final String fallbackReason;
  private final long workspaceBytes;
  private final long offsetAdvance;

  Plan(flashattn_plan plan) {
    kernel = Native.string(plan.kernel());
    List<KernelId> ids = new ArrayList<>();
    for (int i = 0; i < FlashAttn.FLASHATTN_MAX_KERNELS && plan.kernel_kinds(i) != 0; i++) {
      ids.add(KernelId.of(plan.kernel_kinds(i), plan.kernel_instructions(i)));
    }
    kernelIds = Collections.unmodifiableList(ids);
    fallbackReason = Native.string(plan.fallback_reason());
    workspaceBytes = plan.workspace_bytes();
    offsetAdvance = plan.offset_advance();
  }

  private Plan(Plan first, Plan second) {
    kernel = first.kernel + " + " + second.kernel;
    kernelIds = Stream.concat(first.kernelIds.stream(), second.kernelIds.stream()).toList();
    fallbackReason = first.isTuned() ? second.fallbackReason : first.fallbackReason;
    workspaceBytes = Math.max(first.workspaceBytes, second.workspaceBytes);
    offsetAdvance = first.offsetAdvance + second.offsetAdvance;
  }

  /** The plan of two calls that run one after the other, in the same workspace. */
  Plan then(Plan next) {
    return new Plan(this, next);
  }

  /** {@return the kernel's name and configuration, for people to read} */
  public String kernel() {
    return kernel;
  }

  /** {@return the kernels in the order in which they run; none if there is nothing to compute} */
  public List<KernelId> kernelIds() {
    return kernelIds;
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

  /**
   * {@return what to add to the offset of {@link Attention#dropout} so that the next call gets an
   * independent mask; 0 without dropout}
   */
  public long offsetAdvance() {
    return offsetAdvance;
  }

  /** {@return the kernel, followed by the reason if it is the general one} */
  @Override
  public String toString() {
    return isTuned() ? kernel : kernel + " (" + fallbackReason + ")";
  }
}
