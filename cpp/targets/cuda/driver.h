// The thin layer beneath the CUDA target: NVIDIA's driver and libraries, or the simulator.
//
// Everything above it is the same code on both, so the simulator tests it. Failures are TargetErrors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "targets/cuda/problem.h"

namespace sardonyx::cuda {

// Memory that a launch may touch. The simulator holds each access to these; a GPU ignores them.
struct Region {
  const std::byte* begin;
  const std::byte* end;
  bool writable;
};

// A launch of one of our kernels, or a call of a library.
struct Work {
  void* function = nullptr;
  int64_t blocks = 0;
  std::shared_ptr<LibraryPlan> plan;
  // The kernel's parameter; or the address of each of the Problem's roles, and then the workspace's.
  std::vector<int64_t> words;
  std::shared_ptr<const std::vector<Region>> regions;
  uint64_t version = 0;  // equal only where everything else is

  std::byte* address(size_t word) const { return reinterpret_cast<std::byte*>(words[word]); }
};

// A CUDA graph: a chain of work that one call starts. It may be dropped while it runs.
class Graph {
 public:
  virtual ~Graph() = default;
};

// A stream. Calls return before their work is done, so host memory must be pinned, and left alone until then.
class Queue {
 public:
  static constexpr int kMarks = 2;

  virtual ~Queue() = default;
  virtual void upload(std::byte* to, const std::byte* pinned, size_t bytes) = 0;
  virtual void download(std::byte* pinned, const std::byte* from, size_t bytes) = 0;
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void clear(std::byte* data, size_t bytes) = 0;
  virtual void submit(const Work& work) = 0;
  // Later work waits for what other libraries have queued on the legacy default stream so far.
  virtual void follow_default_stream() = 0;

  // Between these, submitted work joins a graph instead of running, and nothing else may be asked of the
  // device. A failed submit ends the capture too.
  virtual void begin_capture() = 0;
  virtual std::unique_ptr<Graph> end_capture() = 0;
  // Puts other work of the same plan, or any kernel for a kernel, in its place, for later launches only.
  virtual void update(Graph& graph, size_t index, const Work& work) = 0;
  virtual void launch(Graph& graph) = 0;

  virtual void set_mark(int mark) = 0;
  virtual void wait_for_mark(int mark) = 0;  // at once, if it was never set
  virtual void wait() = 0;
};

// One device. It lasts as long as the process, as do its queues and modules; any thread may call it.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual size_t total_memory() const = 0;
  // Only an algorithm that keeps our rules on precision, NaN and repeatability. Equal problems get the same
  // plan. It may wait for Python's lock.
  virtual Planned plan(const Problem& problem) = 0;

  virtual std::byte* allocate(size_t bytes) = 0;  // aligned to 256 bytes; null when memory has run out
  virtual void release(std::byte* data) noexcept = 0;
  virtual std::byte* allocate_pinned(size_t bytes) = 0;
  virtual Queue& create_queue() = 0;
  virtual void wait_for_all() noexcept = 0;  // a failure is left for its own queue to report

  // Everything but the source that decides what compile() returns.
  virtual std::string toolchain() const = 0;
  // The embedded file that comes first in every source.
  virtual std::string_view prelude() const = 0;
  virtual std::string compile(const std::string& source) = 0;
  virtual void* load_module(const std::string& image) = 0;
  virtual void* find_function(void* module, const std::string& name) = 0;
};

}  // namespace sardonyx::cuda
