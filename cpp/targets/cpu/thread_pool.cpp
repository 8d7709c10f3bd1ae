// Workers that spin briefly and then sleep.
#include "targets/cpu/thread_pool.h"

#include <sched.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "core/error.h"
#include "core/safepoint.h"
#include "targets/cpu/float_mode.h"

namespace sardonyx::cpu {
namespace {

// Bridges the serial stretches of a run, and the gap between two runs in a Python loop.
constexpr std::chrono::microseconds kSpinTime{300};
// A caller waits this long for a worker before it offers its core, in case the worker needs it.
constexpr std::chrono::microseconds kPatience{2000};
// A few microseconds between looks at the clock.
constexpr int kSpinsPerRound = 256;
// Enough to even out a thread that starts late.
constexpr int64_t kTasksPerThread = 8;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Whether the condition came true in time. With `sharing`, other threads get the core between rounds.
template <class Condition>
bool spin(const Condition& condition, std::chrono::microseconds time, bool sharing) {
  for (std::chrono::steady_clock::time_point deadline;;) {
    for (int i = 0; i < kSpinsPerRound; ++i) {
      if (condition()) return true;
      relax();
    }
    if (sharing) std::this_thread::yield();
    const auto now = std::chrono::steady_clock::now();
    if (deadline == decltype(deadline)()) deadline = now + time;
    if (now > deadline) return false;
  }
}

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// Linux tends to wake a thread on its waker's core, and then leaves the two there for many milliseconds.
// Narrowing the affinity for a moment moves this thread, and pins nothing.
void step_off(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void step_off(int) {}
#endif

// Never destroyed: models may outlive static objects.
struct Registry {
  std::mutex mutex;
  std::map<int, std::weak_ptr<ThreadPool>> pools;

  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }
};

}  // namespace

class ThreadPool::Team {
 public:
  explicit Team(int threads) : shares_(threads), crowded_(threads > available_threads()) {
    workers_.reserve(threads - 1);
    try {
      for (int thread = 1; thread < threads; ++thread)
        workers_.emplace_back([this, thread] { serve(thread); });
    } catch (const std::system_error& error) {
      stop();
      fail(ErrorKind::Target, "cannot start ", threads, " threads: ", error.what());
    }
  }
  ~Team() { stop(); }

  // False in a forked child, where the workers are gone and the locks may be held for ever.
  bool is_alive() const { return generation_ == fork_generation(); }

  bool try_run(int64_t tasks, const void* context, Call call) {
    if (taken_.exchange(true, std::memory_order_acquire)) return false;
    const int64_t sharers = std::min<int64_t>(tasks, std::ssize(shares_));
    for (int64_t i = 0; i < sharers; ++i) {
      shares_[i].next.store(tasks * i / sharers, std::memory_order_relaxed);
      shares_[i].end = tasks * (i + 1) / sharers;
    }
    job_ = {context, call, static_cast<int>(sharers)};
    caller_core_.store(current_core(), std::memory_order_relaxed);
    state_.fetch_add(kNextJob + kOpen);
    if (sleepers_.load() > 0) wake();

    work(0);
    state_.fetch_sub(kOpen);
    const auto finished = [&] { return state_.load(std::memory_order_acquire) % kOpen == 0; };
    for (bool sharing = crowded_; !spin(finished, kPatience, sharing);) sharing = true;

    const std::exception_ptr error = std::exchange(error_, nullptr);
    taken_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  // The state holds, from the low bits up: how many workers are inside the job, whether more may enter, and
  // the job's number.
  static constexpr uint64_t kOpen = 1 << 16;
  static constexpr uint64_t kNextJob = 2 * kOpen;

  struct alignas(kAlignment) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  struct Job {
    const void* context;
    Call call;
    int sharers;
  };

  void wake() {
    mutex_.lock();  // a worker that is about to sleep holds it
    mutex_.unlock();
    wakeup_.notify_all();
  }

  void stop() {
    stopping_ = true;
    state_.fetch_add(kNextJob);
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  void work(int thread) {
    const Job job = job_;
    for (int i = 0; i < job.sharers; ++i) {
      Share& share = shares_[(thread + i) % job.sharers];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task >= share.end) break;
        try {
          job.call(job.context, task, thread);
        } catch (...) {
          const std::lock_guard lock(mutex_);
          if (error_ && failed_task_ < task) continue;
          error_ = std::current_exception();
          failed_task_ = task;
        }
      }
    }
  }

  void await_job_after(uint64_t job) {
    const auto arrived = [&] { return state_.load() / kNextJob != job; };
    if (spin(arrived, kSpinTime, crowded_)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wakeup_.wait(lock, arrived);
    --sleepers_;
  }

  void serve(int thread) {
    FloatMode().enter();
    for (uint64_t job = 0;;) {
      await_job_after(job);
      if (!crowded_) step_off(caller_core_.load(std::memory_order_relaxed));
      uint64_t state = state_.load();
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) continue;
      if (stopping_) return;
      job = state / kNextJob;
      if (!(state & kOpen)) continue;
      work(thread);
      state_.fetch_sub(1, std::memory_order_release);
    }
  }

  alignas(kAlignment) std::atomic<uint64_t> state_ = 0;
  Job job_{};
  std::atomic<int> caller_core_ = -1;
  std::atomic<bool> stopping_ = false;
  alignas(kAlignment) std::atomic<bool> taken_ = false;
  std::atomic<int> sleepers_ = 0;
  std::exception_ptr error_;
  int64_t failed_task_ = 0;
  alignas(kAlignment) std::vector<Share> shares_;
  const bool crowded_;  // there are more threads than cores
  const int generation_ = fork_generation();
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::vector<std::thread> workers_;
};

std::shared_ptr<ThreadPool> ThreadPool::shared(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    fail(ErrorKind::Target, "threads must be from 1 to ", kMaxThreads, ", got ", threads);
  }
  if (threads == 0) threads = available_threads();
  Registry& registry = Registry::get();
  const std::lock_guard lock(registry.mutex);
  std::shared_ptr<ThreadPool> pool = registry.pools[threads].lock();
  if (!pool) registry.pools[threads] = pool = std::make_shared<ThreadPool>(threads);
  return pool;
}

ThreadPool::~ThreadPool() {
  if (const Team* team = team_.load(); team && team->is_alive()) delete team;
}

ThreadPool::Team& ThreadPool::team() {
  if (Team* team = team_.load(std::memory_order_acquire); team && team->is_alive()) return *team;
  const std::lock_guard lock(Registry::get().mutex);
  if (const Team* team = team_.load(); !team || !team->is_alive()) team_ = new Team(threads_);
  return *team_;
}

int64_t ThreadPool::task_count(int64_t count, int64_t grain) const {
  if (threads_ == 1 || count / 2 < grain) return 1;
  const int64_t tasks = std::min(count / std::max<int64_t>(grain, 1), threads_ * kTasksPerThread);
  return tasks < threads_ ? tasks : tasks - tasks % threads_;
}

void ThreadPool::dispatch(int64_t tasks, const void* context, Call call) {
  if (tasks > 1 && threads_ > 1 && team().try_run(tasks, context, call)) return;
  for (int64_t task = 0; task < tasks; ++task) call(context, task, 0);
}

}  // namespace sardonyx::cpu
