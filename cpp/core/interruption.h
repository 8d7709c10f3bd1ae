// Stopping a run from outside: by Ctrl-C, a timeout or a caller's flag.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>

namespace sardonyx {

// While one lives, it is its thread's current one.
class Interruption {
 public:
  // `check` is called now and then, on this thread and at a safepoint, and stops the run by throwing. Without
  // one, nothing stops it.
  explicit Interruption(std::function<void()> check = {});
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  static Interruption* current();  // null outside a run

  // For any thread that works for the run, and holds no lock. Once `check` has thrown, this throws the same.
  void notice();

 private:
  std::function<void()> check_;
  Interruption* outer_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_check_;
  std::exception_ptr reason_;
  std::atomic<bool> is_stopped_ = false;
};

// Lets a long kernel notice an interruption. It is made on the run's thread, and each task takes a copy.
class InterruptionPoll {
 public:
  void after(int64_t multiply_adds) {
    if ((work_ += multiply_adds) < kWorkPerPoll || !interruption_) return;
    work_ = 0;
    interruption_->notice();
  }

 private:
  static constexpr int64_t kWorkPerPoll = 1 << 20;  // a thousand times what reading the clock costs

  Interruption* interruption_ = Interruption::current();
  int64_t work_ = 0;
};

}  // namespace sardonyx
