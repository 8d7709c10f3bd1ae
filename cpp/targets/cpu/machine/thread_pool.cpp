// Workers that spin briefly and then sleep. A job is offered to each worker that it needs, and to no other.
#include "targets/cpu/machine/thread_pool.h"

#include <sched.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "core/error.h"
#include "core/safepoint.h"
#include "targets/cpu/machine/float_mode.h"
#include "targets/cpu/machine/topology.h"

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
  explicit Team(int threads)
      : workers_(threads - 1), fair_share_(threads - 1), crowded_(threads > available_threads()) {
    try {
      for (Worker& worker : workers_) worker.thread = std::thread([this, &worker] { serve(worker); });
    } catch (const std::system_error& error) {
      stop();
      fail(ErrorKind::Target, "cannot start ", threads, " threads: ", error.what());
    }
  }
  ~Team() { stop(); }

  // False in a forked child, where the workers are gone and the locks may be held for ever.
  bool is_alive() const { return generation_ == fork_generation(); }

  void run(int64_t tasks, const void* context, Call call) {
    const int threads = static_cast<int>(std::min<int64_t>(tasks, std::ssize(workers_) + 1));
    auto* const seats =
        static_cast<Seat*>(__builtin_alloca_with_align(threads * sizeof(Seat), 8 * alignof(Seat)));
    Job job{context, call, {seats, static_cast<size_t>(threads)}};
    for (int i = 0; i < threads; ++i)
      new (seats + i) Seat{tasks * i / threads, tasks * (i + 1) / threads, &job};
    if (const int core = current_core(); core != caller_core_.load(std::memory_order_relaxed))
      caller_core_ = core;
    count_jobs(1);
    // Workers that were busy with another caller's job may be free after any task.
    bool is_staffed = false;
    work(seats[0], [&] {
      is_staffed = (is_staffed && fair_share() >= threads - 1) || recruit(job);
      return true;
    });
    count_jobs(-1);
    for (const Seat& seat : job.seats) dismiss(seat);
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  struct Job;
  struct Worker;
  // One thread's run of a job's tasks.
  struct alignas(kAlignment) Seat {
    std::atomic<int64_t> next;
    int64_t end;
    Job* job;
    Worker* worker = nullptr;  // to which it was last offered; the caller's to read and write
  };
  struct Job {
    const void* context;
    Call call;
    std::span<Seat> seats;
    std::exception_ptr error;
    int64_t failed_task = 0;
  };
  struct alignas(kAlignment) Worker {
    std::atomic<uintptr_t> offer = 0;  // a Seat, with kTaken once the worker has begun; or 0 while it is idle
    std::atomic<bool> is_asleep = false;
    alignas(kAlignment) std::mutex mutex;
    std::condition_variable wakeup;
    std::thread thread;
  };
  static constexpr uintptr_t kTaken = 1, kStop = 2;

  static uintptr_t address_of(const Seat& seat) { return reinterpret_cast<uintptr_t>(&seat); }
  static bool is_held(const Seat& seat) {
    return seat.worker && (seat.worker->offer.load(std::memory_order_acquire) & ~kTaken) == address_of(seat);
  }

  // Workers read the share before each task, so it is written only when jobs overlap.
  int fair_share() const { return fair_share_.load(std::memory_order_relaxed); }
  void count_jobs(int change) {
    const int jobs = std::max(open_jobs_ += change, 1),
              share = (static_cast<int>(workers_.size()) + jobs - 1) / jobs;
    if (fair_share() != share) fair_share_.store(share, std::memory_order_relaxed);
  }

  // In order, so that a caller on its own meets the same worker in each seat every time. True if no seat is
  // left empty.
  bool recruit(Job& job) {
    const std::span<Seat> wanted = job.seats.subspan(1, std::min<size_t>(job.seats.size() - 1, fair_share()));
    auto worker = workers_.begin();
    for (Seat& seat : wanted) {
      for (bool is_filled = is_held(seat); !is_filled; ++worker) {
        if (worker == workers_.end()) return false;
        uintptr_t idle = 0;
        is_filled = worker->offer.compare_exchange_strong(idle, address_of(seat));
        if (is_filled) wake(*(seat.worker = &*worker));
      }
    }
    return wanted.size() + 1 == job.seats.size();
  }

  // Takes an offer back, or waits for the worker that has taken it.
  void dismiss(const Seat& seat) const {
    if (uintptr_t offer = address_of(seat);
        !is_held(seat) || seat.worker->offer.compare_exchange_strong(offer, 0))
      return;
    for (bool sharing = crowded_; !spin([&] { return !is_held(seat); }, kPatience, sharing);) sharing = true;
  }

  static void wake(Worker& worker) {
    if (!worker.is_asleep) return;
    worker.mutex.lock();  // it holds this while it falls asleep
    worker.mutex.unlock();
    worker.wakeup.notify_one();
  }

  void stop() {
    for (Worker& worker : workers_) {
      worker.offer = kStop;
      wake(worker);
      if (worker.thread.joinable()) worker.thread.join();
    }
  }

  // Its own tasks and then the others', for as long as `stays` says before each.
  template <class Stays>
  void work(const Seat& own, const Stays& stays) {
    Job& job = *own.job;
    const auto thread = static_cast<int>(&own - job.seats.data());
    for (size_t i = 0; i < job.seats.size(); ++i) {
      Seat& seat = job.seats[(thread + i) % job.seats.size()];
      while (seat.next.load(std::memory_order_relaxed) < seat.end) {
        if (!stays()) return;
        const int64_t task = seat.next.fetch_add(1, std::memory_order_relaxed);
        if (task >= seat.end) break;
        try {
          job.call(job.context, task, thread);
        } catch (...) {
          const std::lock_guard lock(error_mutex_);
          if (job.error && job.failed_task < task) continue;
          job.error = std::current_exception();
          job.failed_task = task;
        }
      }
    }
  }

  void serve(Worker& worker) {
    FloatMode().enter();
    const auto has_offer = [&] { return worker.offer != 0; };
    while (true) {
      if (!spin(has_offer, kSpinTime, crowded_)) {
        std::unique_lock lock(worker.mutex);
        worker.is_asleep = true;
        // An offer that was taken back still means that more are on their way.
        if (!has_offer()) worker.wakeup.wait(lock);
        worker.is_asleep = false;
      }
      uintptr_t offer = worker.offer;
      if (offer == kStop) return;
      if (!crowded_) step_off(caller_core_.load(std::memory_order_relaxed));
      if (offer == 0 || !worker.offer.compare_exchange_strong(offer, offer | kTaken)) continue;
      const Seat& seat = *reinterpret_cast<const Seat*>(offer);
      work(seat, [&] { return &seat - seat.job->seats.data() <= fair_share(); });
      worker.offer.store(0, std::memory_order_release);
    }
  }

  std::vector<Worker> workers_;
  alignas(kAlignment) std::atomic<int> open_jobs_ = 0;
  alignas(kAlignment) std::atomic<int> fair_share_;  // of the workers, for each open job
  std::atomic<int> caller_core_ = -1;
  const bool crowded_;  // there are more threads than cores
  const int generation_ = fork_generation();
  std::mutex error_mutex_;
};

std::shared_ptr<ThreadPool> ThreadPool::shared(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    fail(ErrorKind::Target, "threads must be from 1 to ", kMaxThreads, ", got ", threads);
  }
  if (threads == 0) threads = default_threads();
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

int64_t task_count(int64_t count, int64_t grain, int threads) {
  if (threads == 1 || count / 2 < grain) return 1;
  const int64_t tasks = std::min(count / std::max<int64_t>(grain, 1), threads * kTasksPerThread);
  return tasks < threads ? tasks : tasks - tasks % threads;
}

void ThreadPool::dispatch(int64_t tasks, const void* context, Call call) {
  if (tasks > 1 && threads_ > 1) return team().run(tasks, context, call);
  for (int64_t task = 0; task < tasks; ++task) call(context, task, 0);
}

}  // namespace sardonyx::cpu
