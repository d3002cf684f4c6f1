package org.flashattn.samples.tools.bench;

import static org.bytedeco.cuda.global.cudart.cudaEventCreate;
import static org.bytedeco.cuda.global.cudart.cudaEventDestroy;
import static org.bytedeco.cuda.global.cudart.cudaEventElapsedTime;
import static org.bytedeco.cuda.global.cudart.cudaEventRecord;
import static org.bytedeco.cuda.global.cudart.cudaEventSynchronize;
import static org.flashattn.samples.tools.bench.CudaRuntime.check;

import org.bytedeco.cuda.cudart.CUevent_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/**
 * Times launches on a GPU between two events. A GPU slows as it heats, so a round is a pause and
 * then a short burst, as in benchmarks/peer_timing.py.
 */
final class BurstTimer implements AutoCloseable {
  private static final long PAUSE_MILLIS = 100;
  private static final double BURST_MILLIS = 20;
  private static final int MIN_LAUNCHES = 3;
  private static final int MAX_LAUNCHES = 100;

  private final CUstream_st stream;
  private final Runnable launch;
  private final CUevent_st start = new CUevent_st();
  private final CUevent_st stop = new CUevent_st();

  BurstTimer(DeviceStream stream, Runnable launch) {
    this.stream = Cuda.stream(stream);
    this.launch = launch;
    check("cudaEventCreate", cudaEventCreate(start));
    check("cudaEventCreate", cudaEventCreate(stop));
  }

  /** Returns the milliseconds that one launch takes. */
  double round() {
    pause();
    int fitting = (int) (BURST_MILLIS / millisPerLaunch(2));
    launch.run(); // The GPU is then busy when the clock starts.
    return millisPerLaunch(Math.max(MIN_LAUNCHES, Math.min(MAX_LAUNCHES, fitting)));
  }

  /** As {@link #round}, but a launch that outlasts a burst is made only once. */
  double briefly() {
    pause();
    double first = millisPerLaunch(1);
    int fitting = (int) Math.min(MAX_LAUNCHES, BURST_MILLIS / first);
    return fitting == 0 ? first : millisPerLaunch(fitting);
  }

  private double millisPerLaunch(int launches) {
    check("cudaEventRecord", cudaEventRecord(start, stream));
    for (int i = 0; i < launches; i++) {
      launch.run();
    }
    check("cudaEventRecord", cudaEventRecord(stop, stream));
    check("cudaEventSynchronize", cudaEventSynchronize(stop));
    float[] millis = new float[1];
    check("cudaEventElapsedTime", cudaEventElapsedTime(millis, start, stop));
    return (double) millis[0] / launches;
  }

  private static void pause() {
    try {
      Thread.sleep(PAUSE_MILLIS);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new IllegalStateException("interrupted", e);
    }
  }

  @Override
  public void close() {
    check("cudaEventDestroy", cudaEventDestroy(start));
    check("cudaEventDestroy", cudaEventDestroy(stop));
  }
}
