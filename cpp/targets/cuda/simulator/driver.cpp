// The cuda-sim target: a Driver on the host, for tests.
//
// Queued work is put off until it is waited for, as on a GPU it may be, so a missing wait or memory that is
// reused too soon gives a wrong answer here too. A graph keeps the addresses and sizes that it was given, so
// a missing update does as well.
#include <dlfcn.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/simulator/compiler.h"
#include "targets/cuda/simulator/counts.h"
#include "targets/cuda/simulator/libraries.h"
#include "targets/cuda/simulator/machine.h"
#include "targets/cuda/target.h"

namespace sardonyx::cuda {
namespace {

constexpr size_t kDeviceAlignment = 256;
constexpr size_t kDefaultMemory = size_t{8} << 30;

std::string_view setting(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? text : "";
}

struct SimulatedGraph final : Graph {
  std::vector<Work> steps;
};

// Set while this thread captures. As on a GPU, the capture ends with any call that is not allowed in it.
thread_local std::unique_ptr<SimulatedGraph> capturing;

void refuse_in_capture(const char* doing) {
  if (std::exchange(capturing, nullptr))
    fail(ErrorKind::Target, "cuda-sim: cannot ", doing, " during a capture");
}

class Simulator;

class SimulatedQueue final : public Queue {
 public:
  explicit SimulatedQueue(Simulator& simulator) : simulator_(simulator) {}

  void upload(std::byte* to, const std::byte* pinned, size_t bytes) override {
    push("copies", {{to, to + bytes, true}}, [=] { std::memcpy(flip_address(to), pinned, bytes); });
  }
  void download(std::byte* pinned, const std::byte* from, size_t bytes) override {
    push("copies", {{from, from + bytes, false}}, [=] { std::memcpy(pinned, flip_address(from), bytes); });
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    push("copies", {{to, to + bytes, true}, {from, from + bytes, false}},
         [=] { std::memcpy(flip_address(to), flip_address(from), bytes); });
  }
  void clear(std::byte* data, size_t bytes) override {
    push("copies", {{data, data + bytes, true}}, [=] { std::memset(flip_address(data), 0, bytes); });
  }
  void submit(const Work& work) override;
  void follow_default_stream() override {}

  void begin_capture() override { capturing = std::make_unique<SimulatedGraph>(); }
  std::unique_ptr<Graph> end_capture() override;
  void update(Graph& graph, size_t index, const Work& work) override;
  void launch(Graph& graph) override;

  void set_mark(int mark) override { marks_[mark] = pushed_; }
  void wait_for_mark(int mark) override { wait_for(marks_[mark]); }
  void wait() override { wait_for(pushed_); }

  // With the simulator's lock held. After a fault, work is dropped until the fault has been reported.
  void run_until(uint64_t count) noexcept;

 private:
  struct Task {
    std::vector<Region> regions;
    std::function<void()> run;
  };

  void push(const char* counted_as, std::vector<Region> regions, std::function<void()> run);
  void push(const char* counted_as, const Work& work);
  void wait_for(uint64_t count);

  Simulator& simulator_;
  std::deque<Task> pending_;
  uint64_t pushed_ = 0;
  uint64_t marks_[kMarks] = {};
  std::exception_ptr fault_;
};

class Simulator final : public Driver {
 public:
  Simulator() : compiler_(find_host_compiler()) {
    const std::string_view mode = setting("SARDONYX_SIM_DRY");
    if (mode.starts_with("sm_")) std::from_chars(mode.data() + 3, mode.data() + mode.size(), architecture_);
    toolchain_ = architecture_ ? describe_nvrtc(architecture_)
                 : is_dry      ? "dry"
                               : describe_host_toolchain(compiler_);
  }

  size_t total_memory() const override {
    const char* chosen = std::getenv("SARDONYX_SIM_MEMORY");
    return chosen ? std::strtoull(chosen, nullptr, 10) : kDefaultMemory;
  }
  Planned plan(const Problem& problem) override {
    const std::string_view declined = setting("SARDONYX_SIM_DECLINE");
    if (declined == "all") return {.refusal = "has no algorithm for it"};
    if (declined == "activations" && problem.activation != Activation::None)
      return {.refusal = "has no algorithm with its activation"};
    return plans_.find_or_make(problem, [&] { return plan_simulated(problem); });
  }

  std::byte* allocate(size_t bytes) override {
    refuse_in_capture("allocate memory");
    const std::lock_guard lock(mutex);
    void* block = used_ + bytes <= total_memory() ? std::aligned_alloc(kDeviceAlignment, bytes) : nullptr;
    if (!block) return nullptr;
    std::memset(block, is_dry ? 0 : 0xff, bytes);  // NaN in every float type
    used_ += blocks_[flip_address(block)] = bytes;
    ++counts["allocations"];
    peak_ = std::max(peak_, used_);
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
  std::string_view prelude() const override {
    return is_dry ? kGpuPrelude : "targets/cuda/simulator/prelude.cuh";
  }
  std::string compile(const std::string& source) override {
    if (architecture_) return compile_with_nvrtc(source, architecture_).image;
    return is_dry ? "dry" : compile_shared_object(compiler_, source);
  }
  void* load_module(const std::string& image) override { return is_dry ? this : load_shared_object(image); }
  void* find_function(void* module, const std::string& name) override {
    if (is_dry) return this;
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

  void count(const char* name) {
    const std::lock_guard lock(mutex);
    ++counts[name];
  }

  std::map<std::string, int64_t> take_counts() {
    const std::lock_guard lock(mutex);
    std::map<std::string, int64_t> taken = counts;
    taken["memory"] = static_cast<int64_t>(used_);
    taken["peak_memory"] = static_cast<int64_t>(std::exchange(peak_, used_));
    for (auto& entry : counts) entry.second = 0;
    return taken;
  }

  // Kernels and library calls are counted, but not run.
  const bool is_dry = !setting("SARDONYX_SIM_DRY").empty();
  std::mutex mutex;  // of the memory, the counts, and every queue's work
  std::map<std::string, int64_t> counts = {{"launches", 0}, {"graph_launches", 0}, {"kernels_in_graphs", 0},
                                           {"captures", 0}, {"updates", 0},        {"copies", 0},
                                           {"waits", 0},    {"allocations", 0},    {"traffic", 0}};

 private:
  std::string compiler_;
  std::string toolchain_;
  int architecture_ = 0;  // of the GPU whose cache of kernels a dry run fills
  std::map<const std::byte*, size_t> blocks_;
  size_t used_ = 0;
  size_t peak_ = 0;
  PlanCache plans_;
  std::vector<std::shared_ptr<Buffer>> pinned_;
  std::deque<SimulatedQueue> queues_;
};

void SimulatedQueue::push(const char* counted_as, std::vector<Region> regions, std::function<void()> run) {
  refuse_in_capture("copy");
  const std::lock_guard lock(simulator_.mutex);
  pending_.push_back({std::move(regions), std::move(run)});
  ++pushed_;
  ++simulator_.counts[counted_as];
}

void SimulatedQueue::push(const char* counted_as, const Work& work) {
  const auto* plan = static_cast<const SimulatedPlan*>(work.plan.get());
  const std::vector<Region> regions = plan ? plan->regions(work) : *work.regions;
  const bool reversed = setting("SARDONYX_SIM_ORDER") == "reverse";
  push(counted_as, regions, [=, this] {
    if (simulator_.is_dry) return;
    int64_t& traffic = simulator_.counts["traffic"];
    if (!plan) {
      traffic += run_grid(*static_cast<const SimulatedKernel*>(work.function), work.blocks, work.words.data(),
                          regions, reversed);
      return;
    }
    plan->run(work);
    for (const Region& region : regions) traffic += region.end - region.begin;
  });
}

// SARDONYX_SIM_FAULT plants what a library or the engine might do wrong, here and in update().
void SimulatedQueue::submit(const Work& work) {
  if (!capturing) return push("launches", work);
  if (setting("SARDONYX_SIM_FAULT") == "allocation") simulator_.allocate(kDeviceAlignment);
  if (setting("SARDONYX_SIM_FAULT") == "wait") wait();
  capturing->steps.push_back(work);
}

std::unique_ptr<Graph> SimulatedQueue::end_capture() {
  simulator_.count("captures");
  return std::move(capturing);
}

void SimulatedQueue::update(Graph& graph, size_t index, const Work& work) {
  Work& step = static_cast<SimulatedGraph&>(graph).steps.at(index);
  if (step.plan != work.plan) fail(ErrorKind::Target, "cuda-sim: an update changes the shape of a graph");
  simulator_.count("updates");
  if (setting("SARDONYX_SIM_FAULT") != "stale") step = work;
}

void SimulatedQueue::launch(Graph& graph) {
  simulator_.count("graph_launches");
  for (const Work& step : static_cast<SimulatedGraph&>(graph).steps) push("kernels_in_graphs", step);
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
  refuse_in_capture("wait");
  const std::lock_guard lock(simulator_.mutex);
  ++simulator_.counts["waits"];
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

std::map<std::string, int64_t> take_simulator_counts() {
  return static_cast<Simulator&>(open_simulator(0).driver).take_counts();
}

}  // namespace sardonyx::cuda
