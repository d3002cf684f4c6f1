package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.lang.ref.Reference;
import java.util.function.Function;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;
import org.flashattn.peer.flashattn_plan;
import org.flashattn.peer.flashattn_stream;

/** An operation of the C ABI with its argument struct, to be run or prepared. Used once. */
final class Call<A> {
  /** An operation's function that validates and describes a call. */
  interface Planner<A> {
    int plan(flashattn_stream stream, A args, flashattn_plan plan, flashattn_error error);
  }

  /** An operation's function that queues a call. */
  interface Launcher<A> {
    int launch(
        flashattn_stream stream, A args, Pointer workspace, long bytes, flashattn_error error);
  }

  private final DeviceStream stream;
  private final Operands operands;
  private final A args;
  private final Planner<A> planner;
  private final Launcher<A> launcher;
  private Call<?> next;

  Call(DeviceStream stream, Operands operands, A args, Planner<A> planner, Launcher<A> launcher) {
    this.stream = requireNonNull(stream, "stream is null");
    this.operands = operands;
    this.args = args;
    this.planner = planner;
    this.launcher = launcher;
  }

  /** Adds a call on the same operands, which is validated with this one and queued after it. */
  Call<A> then(Call<?> next) {
    this.next = next;
    return this;
  }

  /** Validates the call. */
  Plan plan() {
    Plan plan = validate(Plan::new);
    return next == null ? plan : plan.then(next.plan());
  }

  /** Likewise, but spares the making of a {@link Plan}. */
  long workspaceBytes() {
    long bytes = validate(flashattn_plan::workspace_bytes);
    return next == null ? bytes : Math.max(bytes, next.workspaceBytes());
  }

  /** Validates this call alone, and reads its plan. */
  <T> T validate(Function<flashattn_plan, T> reader) {
    flashattn_plan plan = operands.struct(flashattn_plan.class, flashattn_plan::new);
    plan.size(Loader.sizeof(flashattn_plan.class));
    stream.call(operands, (peer, error) -> planner.plan(peer, args, plan, error));
    try {
      return reader.apply(plan);
    } finally {
      Reference.reachabilityFence(operands);
    }
  }

  PreparedCall prepare() {
    Plan plan = plan();
    return stream.exclusively(
        () -> new PreparedCall(operands, launch(plan.workspaceBytes()), stream.newToken(), plan));
  }

  void run() {
    try {
      if (!ranWithoutPlan()) {
        queue(workspaceBytes());
      }
    } finally {
      operands.recycle();
    }
  }

  /**
   * A launch validates its call too, and a GPU's refuses a workspace that is too small. The CPU's
   * would make do with fewer threads.
   */
  private boolean ranWithoutPlan() {
    if (next != null || stream.device().isCpu()) {
      return false;
    }
    try {
      queue(0);
      return true;
    } catch (BadDataException e) {
      throw e;
    } catch (IllegalArgumentException e) {
      // Nothing has run. The plan throws again, unless the workspace was the cause.
      return false;
    }
  }

  private void queue(long workspaceBytes) {
    stream.runLocked(() -> stream.call(operands, launch(workspaceBytes)));
  }

  private DeviceStream.Function launch(long workspaceBytes) {
    Storage workspace = stream.sharedWorkspace(workspaceBytes);
    Pointer memory = Native.pointer(workspace.region().address());
    long bytes = workspace.region().bytes();
    return (peer, error) -> launch(peer, memory, bytes, error);
  }

  private int launch(flashattn_stream peer, Pointer workspace, long bytes, flashattn_error error) {
    int status = launcher.launch(peer, args, workspace, bytes, error);
    if (next == null) {
      return status;
    }
    if (status == FlashAttn.FLASHATTN_INVALID_DATA) {
      // The good sequences need the rest of the work too, as they get it on a GPU. That reads the
      // same lengths and pages, so it has nothing to add to the message.
      next.launch(peer, workspace, bytes, /* error= */ null);
    }
    return status == FlashAttn.FLASHATTN_OK ? next.launch(peer, workspace, bytes, error) : status;
  }
}
