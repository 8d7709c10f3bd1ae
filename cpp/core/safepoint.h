// What makes `fork` safe: it waits until every other thread that works in the engine has left it, or has come
// to a safepoint, where it holds no lock and nothing shared is half changed. So no mutex, once-flag or
// static's guard needs a handler of its own, as long as it is not held across a safepoint.
#pragma once

#include <atomic>

namespace sardonyx {

// Marks this thread as working in the engine, together with the threads that it hands tasks to.
class Working {
 public:
  Working();
  Working(const Working&) = delete;
  Working& operator=(const Working&) = delete;
  ~Working();

 private:
  bool was_working_;
};

// Lifts that mark around a wait that may be long, such as for Python.
class Safepoint {
 public:
  Safepoint();
  Safepoint(const Safepoint&) = delete;
  Safepoint& operator=(const Safepoint&) = delete;
  ~Safepoint();

 private:
  bool was_working_;
};

// The one kind of lock that may be held across a safepoint. Waiting for it is one, and a forked child finds
// it free, so what it guards must be whole at each safepoint.
class SafepointMutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<int> held_in_ = 0;  // a fork_generation(), or 0
};

// 1, and one more in each forked child than in its parent.
int fork_generation();

// Returns once no thread is working. The caller must not be.
void wait_for_safepoints();

}  // namespace sardonyx
