// The thread pool, the choice of instruction set, and the floating-point mode.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <thread>

#include "core/error.h"
#include "targets/cpu/instruction_sets.h"
#include "targets/cpu/kernel.h"
#include "testing.h"

namespace sardonyx::cpu {
namespace {

// Whether each position is visited exactly once, by threads that the pool has.
bool covers(ThreadPool& pool, int64_t count, int64_t grain) {
  std::vector<int> visits(count);
  pool.split(count, grain, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t i = begin; i < end; ++i) visits[i] += thread < pool.threads() ? 1 : 2;
  });
  return std::count(visits.begin(), visits.end(), 1) == count;
}

// Whether a worker joins in: the caller's task lasts until one does, or ten seconds.
bool has_help(ThreadPool& pool) {
  std::atomic<bool> helped = false;
  pool.run(2, [&](int64_t, int thread) {
    if (thread != 0) helped = true;
    for (int wait = 0; wait < 10000 && !helped; ++wait) usleep(1000);
  });
  return helped;
}

TEST_CASE("the pool covers every range once, also for callers that overlap or nest", "[threads]") {
  ThreadPool pool(4);
  std::atomic<int> failures = 0;
  const auto exercise = [&] {
    for (int64_t count = 0; count < 1500; ++count) failures += !covers(pool, count, 1 + count % 40);
    pool.run(8, [&](int64_t, int) { failures += !covers(pool, 100, 1); });
  };
  std::thread first(exercise), second(exercise);
  exercise();
  first.join();
  second.join();
  CHECK(failures == 0);
}

TEST_CASE("a small job stays on the caller, and sleeping workers wake for a large one", "[threads]") {
  ThreadPool pool(2);
  pool.split(100, 64, [](int64_t begin, int64_t end, int thread) {
    CHECK((begin == 0 && end == 100 && thread == 0));
  });
  CHECK(has_help(pool));
  usleep(20000);
  CHECK(has_help(pool));
}

TEST_CASE("a job of few tasks has only so many threads", "[threads]") {
  ThreadPool pool(8);
  std::atomic<int> highest = 0;
  for (int job = 0; job < 200; ++job) {
    pool.run(3, [&](int64_t, int thread) {
      if (thread > 2) highest = thread;
      usleep(10);
    });
  }
  CHECK(highest == 0);
}

TEST_CASE("a caller gets its share of workers that are busy with another's job", "[threads]") {
  ThreadPool pool(5);
  std::atomic<int> first_threads = 0, second_threads = 0;
  const auto note = [](std::atomic<int>& threads, int thread) { threads |= 1 << thread; };
  const auto is_shared = [&] { return second_threads == 0b111; };
  std::thread first([&] {
    pool.run(50000, [&](int64_t, int thread) {
      note(first_threads, thread);
      if (!is_shared()) usleep(1000);
    });
  });
  while (first_threads != 0b11111) usleep(100);
  pool.run(20000, [&](int64_t, int thread) {
    if (is_shared()) return;
    note(second_threads, thread);
    usleep(500);
  });
  first.join();
  CHECK(is_shared());
}

TEST_CASE("the lowest task's exception reaches the caller", "[threads]") {
  ThreadPool pool(3);
  const auto failing = [](int64_t task, int) { require(task < 7, "task ", task); };
  for (int attempt = 0; attempt < 20; ++attempt) CHECK_THROWS_WITH(pool.run(30, failing), "task 7");
  CHECK(covers(pool, 1000, 1));
}

TEST_CASE("a forked child gets workers of its own", "[cpu][fork]") {
  auto pool = ThreadPool::shared(5);
  REQUIRE(has_help(*pool));
  const pid_t child = fork();
  if (child == 0) {
    const bool works = has_help(*pool);
    pool.reset();
    _exit(works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

TEST_CASE("pools of one size are shared, and a senseless size is refused", "[threads]") {
  CHECK(ThreadPool::shared(2) == ThreadPool::shared(2));
  CHECK(ThreadPool::shared(0)->threads() == default_threads());
  CHECK_THROWS_AS(ThreadPool::shared(-1), Error);
  CHECK_THROWS_AS(ThreadPool::shared(kMaxThreads + 1), Error);
}

TEST_CASE("SARDONYX_ISA lowers the instruction set, and must name one", "[cpu]") {
  const Setting lowest("SARDONYX_ISA", "baseline");
  CHECK(chosen_isa() == Isa::Baseline);
  const Setting unknown("SARDONYX_ISA", "mmx");
  CHECK_THROWS_AS(runtime::create_target("cpu"), Error);
}

TEST_CASE("a run rounds to nearest, and leaves the caller's mode and flags as they were", "[cpu]") {
  const auto stream = runtime::create_target("cpu", 1)->create_stream();
  volatile float one = 1, tiny = 0x1p-30f;
  std::fesetround(FE_UPWARD);
  std::feclearexcept(FE_ALL_EXCEPT);
  stream->enter();
  const volatile float inside = one + tiny;
  stream->leave();
  const int flags = std::fetestexcept(FE_ALL_EXCEPT);
  const volatile float outside = one + tiny;
  std::fesetround(FE_TONEAREST);
  CHECK((inside == 1 && outside > 1 && flags == 0));
}

}  // namespace
}  // namespace sardonyx::cpu
