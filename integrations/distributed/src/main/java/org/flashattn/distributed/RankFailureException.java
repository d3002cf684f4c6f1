package org.flashattn.distributed;

/**
 * A rank has failed, has left, or has not answered within the time limit. The {@link Group} is then
 * of no more use: close it, and start another.
 */
public final class RankFailureException extends IllegalStateException {
  private static final long serialVersionUID = 1L;

  /**
   * Makes one, as a {@link Transport} does.
   *
   * @param message what happened
   */
  public RankFailureException(String message) {
    super(message);
  }
}
