#include "cpu/thread_pool.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/quota.h"

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
#elif defined(_WIN32)
#include <windows.h>
#elif defined(__APPLE__)
#include <dlfcn.h>
#endif

namespace flashattn::cpu {
namespace {

constexpr int kMaxThreads = FLASHATTN_MAX_CPU_THREADS;
// Long enough to bridge the gap between a model's layers, and about the cost of sleeping twice.
constexpr std::chrono::microseconds kSpinTime{100};

#ifdef __linux__
// The process's mask rather than this thread's, which its owner may have pinned to one core.
bool process_affinity(cpu_set_t& cores) {
  return sched_getaffinity(getpid(), sizeof cores, &cores) == 0;
}
#endif

int count_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (process_affinity(cores)) return lesser(CPU_COUNT(&cores), cores_in_quota());
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

int default_threads() { return clamped(count_cores(), 1, kMaxThreads); }

void set_up_worker() {
#ifdef __linux__
  cpu_set_t cores;
  if (process_affinity(cores)) (void)sched_setaffinity(0, sizeof cores, &cores);
  (void)pthread_setname_np(pthread_self(), "flashattn");
#endif
}

// Workers never end, so their code must stay mapped when a JVM unloads the library. On Linux a
// linker flag does that.
void pin_library() {
#if defined(_WIN32)
  HMODULE library = nullptr;
  (void)GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                           reinterpret_cast<LPCWSTR>(&kSpinTime), &library);
#elif defined(__APPLE__)
  Dl_info library{};
  if (dladdr(&kSpinTime, &library) != 0) (void)dlopen(library.dli_fname, RTLD_NOW | RTLD_NODELETE);
#endif
}

// Polls for a short while, and returns whether the condition came true.
template <class Condition>
bool spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// One call of run_seats. It lives on the caller's stack.
struct Job {
  SeatFunction function;
  const void* context;
  int seats;
  int taken = 1;
  std::atomic<int> running{0};  // workers only
  Job* next = nullptr;

  void run(int seat) const {
    const FloatMode mode;
    function(context, seat);
  }
};

// A caller never waits for a worker that has not begun, so busy or missing workers only cost speed.
class Pool {
 public:
  Pool() { pin_library(); }

  int threads() const { return threads_; }

  void set_threads(int threads) {
    const std::scoped_lock lock(mutex_);
    threads_ = threads;
    can_grow_ = true;
  }

  void run(Job& job) {
    post(job);
    job.run(0);
    withdraw(job);
    const auto finished = [&job] { return job.running == 0; };
    if (spin_until(finished)) return;
    std::unique_lock lock(mutex_);
    finished_.wait(lock, finished);
  }

 private:
  void post(Job& job) {
    {
      const std::scoped_lock lock(mutex_);
      grow(job.seats - 1);
      *link_to(nullptr) = &job;
    }
    // After the unlock, or the workers that poll this would fall asleep on the mutex.
    free_seats_ += job.seats - 1;
    for (int seat = 1; seat < job.seats; ++seat) posted_.notify_one();
  }

  void withdraw(Job& job) {
    const std::scoped_lock lock(mutex_);
    *link_to(&job) = job.next;
    free_seats_ -= job.seats - job.taken;
  }

  Job** link_to(const Job* job) {
    Job** link = &jobs_;
    while (*link != job) link = &(*link)->next;
    return link;
  }

  Job* first_with_free_seat() const {
    Job* job = jobs_;
    while (job != nullptr && job->taken == job->seats) job = job->next;
    return job;
  }

  void grow(int workers) {
    try {
      for (; can_grow_ && workers_ < workers; ++workers_) std::thread([this] { work(); }).detach();
    } catch (const std::exception&) {
      can_grow_ = false;
    }
  }

  [[noreturn]] void work() {
    set_up_worker();
    for (;;) {
      const bool wanted = spin_until([this] { return free_seats_ > 0; });
      std::unique_lock lock(mutex_);
      if (!wanted && first_with_free_seat() == nullptr) posted_.wait(lock);
      Job* const job = first_with_free_seat();
      if (job == nullptr) continue;
      const int seat = job->taken++;
      --free_seats_;
      ++job->running;
      lock.unlock();

      job->run(seat);
      // The job may be gone as soon as its count is 0.
      if (--job->running > 0) continue;
      lock.lock();
      finished_.notify_all();
    }
  }

  std::atomic<int> threads_{default_threads()};
  std::atomic<int> free_seats_{0};  // a hint, for workers to poll without the lock
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* jobs_ = nullptr;  // oldest first
  int workers_ = 0;
  bool can_grow_ = true;  // false from a refusal by the system until the next set_threads
};

// Never destroyed, so the process can exit while workers sleep or other threads are in a call.
Pool& pool() {
  static Pool* const instance = new Pool;
  return *instance;
}

}  // namespace

void run_seats(int seats, SeatFunction function, const void* context) {
  Job job{function, context, seats};
  if (seats > 1) {
    pool().run(job);
  } else {
    job.run(0);
  }
}

void await_progress(const std::atomic<int>& progress, int goal) {
  const auto reached = [&] { return progress.load(std::memory_order_acquire) >= goal; };
  if (spin_until(reached)) return;
  while (!reached()) std::this_thread::sleep_for(kSpinTime / 4);
}

void set_threads(int threads) {
  FA_REQUIRE(0 <= threads && threads <= kMaxThreads,
             "threads is %d; expected 1 to %d, or 0 for one on each core", threads, kMaxThreads);
  pool().set_threads(threads == 0 ? default_threads() : threads);
}

int threads() { return pool().threads(); }

}  // namespace flashattn::cpu
