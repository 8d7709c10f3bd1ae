// The cuda-sim target: a Driver on the host, for tests.
//
// Queued work is put off until it is waited for, as on a GPU it may be, so a missing wait or memory that is
// reused too soon gives a wrong answer here too.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "targets/cuda/simulator/compiler.h"
#include "targets/cuda/simulator/libraries.h"
#include "targets/cuda/simulator/machine.h"
#include "targets/cuda/target.h"

namespace sardonyx::cuda {
namespace {

constexpr size_t kDeviceAlignment = 256;
constexpr size_t kDefaultMemory = size_t{8} << 30;

class Simulator;

class SimulatedQueue final : public Queue {
 public:
  explicit SimulatedQueue(Simulator& simulator) : simulator_(simulator) {}

  void upload(std::byte* to, const std::byte* pinned, size_t bytes) override {
    push({{to, to + bytes, true}}, [=] { std::memcpy(flip_address(to), pinned, bytes); });
  }
  void download(std::byte* pinned, const std::byte* from, size_t bytes) override {
    push({{from, from + bytes, false}}, [=] { std::memcpy(pinned, flip_address(from), bytes); });
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    push({{to, to + bytes, true}, {from, from + bytes, false}},
         [=] { std::memcpy(flip_address(to), flip_address(from), bytes); });
  }
  void launch(void* function, unsigned blocks, std::span<const int64_t> parameters,
              std::span<const Region> regions) override {
    const char* order = std::getenv("SARDONYX_SIM_ORDER");
    const bool reversed = order && std::string_view(order) == "reverse";
    const std::vector<Region> allowed(regions.begin(), regions.end());
    push(allowed, [=, words = std::vector(parameters.begin(), parameters.end())] {
      run_grid(*static_cast<const SimulatedKernel*>(function), blocks, words.data(), allowed, reversed);
    });
  }
  bool multiply(const Gemm& gemm, const Workspace&) override {
    push(check_call(gemm), [=] { simulate_call(gemm); });
    return true;
  }
  bool convolve(const Convolution& convolution, const Workspace&) override {
    push(check_call(convolution), [=] { simulate_call(convolution); });
    return true;
  }

  void set_mark(int mark) override { marks_[mark] = pushed_; }
  void wait_for_mark(int mark) override { wait_for(marks_[mark]); }
  void wait() override { wait_for(pushed_); }

  // With the simulator's lock held. After a fault, work is dropped until the fault has been reported.
  void run_until(uint64_t count) noexcept;

 private:
  struct Work {
    std::vector<Region> regions;
    std::function<void()> run;
  };

  void push(std::vector<Region> regions, std::function<void()> run);
  void wait_for(uint64_t count);

  Simulator& simulator_;
  std::deque<Work> pending_;
  uint64_t pushed_ = 0;
  uint64_t marks_[kMarks] = {};
  std::exception_ptr fault_;
};

class Simulator final : public Driver {
 public:
  Simulator() : compiler_(find_host_compiler()), toolchain_(describe_host_toolchain(compiler_)) {}

  size_t total_memory() const override {
    const char* chosen = std::getenv("SARDONYX_SIM_MEMORY");
    return chosen ? std::strtoull(chosen, nullptr, 10) : kDefaultMemory;
  }
  bool has_library(Library) override { return true; }

  std::byte* allocate(size_t bytes) override {
    const std::lock_guard lock(mutex);
    void* block = used_ + bytes <= total_memory() ? std::aligned_alloc(kDeviceAlignment, bytes) : nullptr;
    if (!block) return nullptr;
    std::memset(block, 0xff, bytes);  // NaN in every float type
    used_ += blocks_[flip_address(block)] = bytes;
    return flip_address(block);
  }
  void release(std::byte* data) noexcept override {
    const std::lock_guard lock(mutex);
    used_ -= blocks_.extract(data).mapped();
    std::free(flip_address(data));
  }
  std::byte* allocate_pinned(size_t bytes) override {
    const std::lock_guard lock(mutex);
    return pinned_.emplace_back(allocate_host(bytes))->data;
  }
  Queue& create_queue() override {
    const std::lock_guard lock(mutex);
    return queues_.emplace_back(*this);
  }
  void wait_for_all() noexcept override {
    const std::lock_guard lock(mutex);
    for (SimulatedQueue& queue : queues_) queue.run_until(UINT64_MAX);
  }

  std::string toolchain() const override { return toolchain_; }
  std::string_view prelude() const override { return "targets/cuda/simulator/prelude.cuh"; }
  std::string compile(const std::string& source) override { return compile_shared_object(compiler_, source); }
  void* load_module(const std::string& image) override { return load_shared_object(image); }
  void* find_function(void* module, const std::string& name) override {
    void* function = dlsym(module, name.c_str());
    ensure(function != nullptr, "a module lacks the kernel ", name);
    return function;
  }

  void check_allocated(const Region& region) const {
    auto block = blocks_.upper_bound(region.begin);
    if (block == blocks_.begin() || (--block, region.end > block->first + block->second)) {
      fail(ErrorKind::Target, "cuda-sim: queued work uses memory that is not allocated on the device");
    }
  }

  std::mutex mutex;  // of the memory, and of every queue's work

 private:
  std::string compiler_;
  std::string toolchain_;
  std::map<const std::byte*, size_t> blocks_;
  size_t used_ = 0;
  std::vector<std::shared_ptr<Buffer>> pinned_;
  std::deque<SimulatedQueue> queues_;
};

void SimulatedQueue::push(std::vector<Region> regions, std::function<void()> run) {
  const std::lock_guard lock(simulator_.mutex);
  pending_.push_back({std::move(regions), std::move(run)});
  ++pushed_;
}

void SimulatedQueue::run_until(uint64_t count) noexcept {
  for (; !pending_.empty() && pushed_ - pending_.size() < count; pending_.pop_front()) {
    if (fault_) continue;
    try {
      for (const Region& region : pending_.front().regions) simulator_.check_allocated(region);
      pending_.front().run();
    } catch (...) {
      fault_ = std::current_exception();
    }
  }
}

void SimulatedQueue::wait_for(uint64_t count) {
  const std::lock_guard lock(simulator_.mutex);
  run_until(count);
  if (!fault_) return;
  pending_.clear();
  std::rethrow_exception(std::exchange(fault_, nullptr));
}

std::string describe_simulator() {
  return cat("a simulator for tests, not a GPU: it runs the CUDA kernels on the host, through ",
             find_host_compiler());
}

Gpu& open_simulator(int index) {
  if (index != 0) fail(ErrorKind::Target, "cuda-sim has one device, got the index ", index);
  static Gpu* const gpu = new Gpu(*new Simulator, {Device::Kind::CudaSimulator});
  return *gpu;
}

const runtime::TargetRegistration simulator_target =
    register_target("cuda-sim", describe_simulator, open_simulator);

}  // namespace
}  // namespace sardonyx::cuda
