#include "core/safepoint.h"

#include <pthread.h>

#include <utility>

namespace sardonyx {
namespace {

// The number of working threads, plus kClosed for each thread that keeps others from starting.
constexpr int kClosed = 1 << 20;
std::atomic<int> state = 0;
std::atomic<int> generation = 1;
thread_local bool is_working = false;

// Returns what it was before.
bool set_working(bool working) {
  if (working == is_working) return working;
  if (working) {
    for (int seen = state.load(); seen >= kClosed || !state.compare_exchange_weak(seen, seen + 1);) {
      if (seen < kClosed) continue;
      state.wait(seen);
      seen = state.load();
    }
  } else if (state.fetch_sub(1) >= kClosed) {
    state.notify_all();
  }
  return std::exchange(is_working, working);
}

void close_and_wait() {
  for (int seen = state += kClosed; seen % kClosed > 0; seen = state.load()) state.wait(seen);
}

void reopen() {
  state -= kClosed;
  state.notify_all();
}

// A thread that forks while it works is in a library that starts a helper program, as NVIDIA's driver may.
// Others may be waiting for its locks, and the child will not use the engine.
void before_fork() {
  if (!is_working) close_and_wait();
}

void in_parent() {
  if (!is_working) reopen();
}

void in_child() {
  state = is_working ? 1 : 0;
  ++generation;
}

[[maybe_unused]] const int kRegistered = pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

Working::Working() : was_working_(set_working(true)) {}
Working::~Working() { set_working(was_working_); }

Safepoint::Safepoint() : was_working_(set_working(false)) {}
Safepoint::~Safepoint() { set_working(was_working_); }

void SafepointMutex::lock() {
  while (held_in_.exchange(fork_generation()) == fork_generation()) {
    const Safepoint waiting;
    held_in_.wait(fork_generation());
  }
}

void SafepointMutex::unlock() {
  held_in_ = 0;
  held_in_.notify_all();
}

int fork_generation() { return generation.load(std::memory_order_relaxed); }

void wait_for_safepoints() {
  close_and_wait();
  reopen();
}

}  // namespace sardonyx
