package org.flashattn;

/**
 * An operation bound to its stream, its tensors and a workspace of its own, to be run many times.
 *
 * <p>Each run reads the tensors' present contents, lengths and offsets included.
 *
 * @see Attention#prepare
 * @see Append#prepare
 */
public final class PreparedCall implements AutoCloseable {
  private final Operands operands;
  private final DeviceStream.Function launch;
  private final Storage workspace;
  private final Plan plan;

  PreparedCall(Operands operands, DeviceStream.Function launch, Storage workspace, Plan plan) {
    this.operands = operands;
    this.launch = launch;
    this.workspace = workspace;
    this.plan = plan;
    operands.use("the prepared call", workspace);
  }

  /**
   * Queues the operation on its stream. This is one native call, which allocates nothing on the
   * Java heap or on a GPU and does not wait for one, so a CUDA graph can capture it.
   *
   * @throws IllegalStateException if this call, its stream or one of its tensors is closed
   */
  public void run() {
    workspace.stream().call(operands, launch);
  }

  /** {@return how the call runs, as decided when it was prepared} */
  public Plan plan() {
    return plan;
  }

  /**
   * Frees the workspace, once the device's queued work is done, and leaves the tensors open. A
   * graph that has captured the call must not be launched afterwards. Closing twice does nothing.
   *
   * @throws IllegalStateException if there is a workspace to free while a graph is being captured;
   *     the call then stays usable
   */
  @Override
  public void close() {
    workspace.close();
  }
}
