package org.flashattn;

/**
 * An operation bound to its stream and its tensors, to be run many times.
 *
 * <p>Each run reads the tensors' present contents, lengths and offsets included. The workspace is
 * the stream's, so many prepared calls take little more memory than one.
 *
 * @see Attention#prepare
 * @see Attention#prepareBackward
 * @see Append#prepare
 * @see BlockSelection#prepareSummarize
 * @see BlockSelection#prepareSelect
 * @see Quantizer#prepare
 * @see Rotary#prepare
 * @see Softmax#prepare
 */
public final class PreparedCall implements AutoCloseable {
  private final Operands operands;
  private final DeviceStream.Function launch;
  private final Storage token;
  private final Plan plan;

  PreparedCall(Operands operands, DeviceStream.Function launch, Storage token, Plan plan) {
    this.operands = operands;
    this.launch = launch;
    this.token = token;
    this.plan = plan;
    operands.use("the prepared call", token);
  }

  /**
   * Queues the operation on its stream. This allocates nothing on the Java heap or on a GPU and
   * does not wait for one, so a CUDA graph can capture it.
   *
   * @throws AlreadyClosedException if this call, its stream or one of its tensors is closed
   * @throws BadDataException on the CPU, if a tensor holds bad data
   */
  public void run() {
    token.stream().call(operands, launch);
  }

  /** {@return how the call runs, as decided when it was prepared} */
  public Plan plan() {
    return plan;
  }

  /**
   * Ends the call, without waiting for the device. Its tensors stay open, and the workspace stays
   * with the stream. Closing twice does nothing.
   */
  @Override
  public void close() {
    token.close();
  }
}
