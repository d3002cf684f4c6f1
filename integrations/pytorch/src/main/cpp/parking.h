// After each of PyTorch's operators, its OpenMP threads spin for milliseconds, on the cores that
// flashattn's threads are about to need.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "libtorch.h"

namespace flashattn::torch {

// Runs `work` on this thread, in a parallel region whose other threads sleep. It must not throw.
template <class Work>
void with_threads_parked(const Work& work) {
  const Libtorch& torch = libtorch();
  if (torch.parallel_region == nullptr) return work();

  struct Region {
    const Work& work;
    const std::thread::id caller = std::this_thread::get_id();
    std::mutex mutex{};
    std::condition_variable wake{};
    bool done = false;

    void enter() {
      if (std::this_thread::get_id() == caller) {
        work();
        const std::lock_guard<std::mutex> lock(mutex);
        done = true;
        wake.notify_all();
      } else {
        std::unique_lock<std::mutex> lock(mutex);
        wake.wait(lock, [this] { return done; });
      }
    }
  } region{work};
  torch.parallel_region([](void* it) { static_cast<Region*>(it)->enter(); }, &region,
                        torch.threads(), 0);
}

}  // namespace flashattn::torch
