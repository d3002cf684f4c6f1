package org.flashattn;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;

/** Runs parts of a test on other threads. */
final class Threads {
  private Threads() {}

  /** Starts the tasks at once, each on a new thread, and rethrows what they throw. */
  static void together(List<Runnable> tasks) throws Exception {
    CyclicBarrier start = new CyclicBarrier(tasks.size());
    List<FutureTask<Void>> futures = new ArrayList<>();
    for (Runnable task : tasks) {
      FutureTask<Void> future =
          new FutureTask<>(
              () -> {
                start.await();
                task.run();
                return null;
              });
      futures.add(future);
      Thread thread = new Thread(future);
      thread.setDaemon(true);
      thread.start();
    }
    for (FutureTask<Void> future : futures) {
      future.get(5, TimeUnit.MINUTES);
    }
  }

  /** Closes something while another thread repeats a call, which has to end in an exception. */
  static void closeWhileRunning(PreparedCall call, Runnable close, String cause) throws Exception {
    Semaphore running = new Semaphore(0);
    together(
        List.of(
            () -> Expect.closed(() -> runForever(call, running), cause),
            () -> {
              running.acquireUninterruptibly(2);
              close.run();
            }));
  }

  private static void runForever(PreparedCall call, Semaphore running) {
    while (true) {
      call.run();
      running.release();
    }
  }
}
