// The threads that kernels share their work with.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

namespace sardonyx::cpu {

// How many tasks ThreadPool::split makes of `count` things.
int64_t task_count(int64_t count, int64_t grain, int threads);

// The caller always works too, as thread 0, and waits for no worker that has not begun: one that is asleep or
// descheduled costs nothing. Callers that overlap share the workers, and one may get none. So tasks must
// never wait for one another, and results must not depend on which thread ran what.
class ThreadPool {
 public:
  // The one pool of this many threads, the caller included. 0 means default_threads().
  static std::shared_ptr<ThreadPool> shared(int threads);

  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, tasks); `thread` is below both `tasks` and threads().
  // Thread t begins with the t-th run of consecutive tasks, which keeps data in one core's cache from kernel
  // to kernel, and then helps the others. If tasks throw, the lowest one's exception is rethrown here.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* context, int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Calls body(begin, end, thread) on ranges that cover [0, count). `grain` is the least that is worth
  // handing to another thread, a few microseconds of work. The ranges depend on the thread count.
  template <class Body>
  void split(int64_t count, int64_t grain, const Body& body) {
    if (count <= 0) return;
    const int64_t tasks = task_count(count, grain, threads_);
    run(tasks, [&](int64_t task, int thread) {
      if (tasks == 1) return void(body(int64_t{0}, count, thread));
      body(count * task / tasks, count * (task + 1) / tasks, thread);
    });
  }
  // The same, with body(index, thread) for each index.
  template <class Body>
  void for_each(int64_t count, int64_t grain, const Body& body) {
    split(count, grain, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t index = begin; index < end; ++index) body(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int64_t task, int thread);
  class Team;

  void dispatch(int64_t tasks, const void* context, Call call);
  Team& team();

  int threads_;
  std::atomic<Team*> team_ = nullptr;  // started on first use, and again after fork
};

}  // namespace sardonyx::cpu
