// The cuda target: a Driver over NVIDIA's.
//
// It works in the device's primary context, which PyTorch and the other users of the runtime API share, and
// leaves each thread's current context as it found it.
#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "core/number.h"
#include "targets/cuda/nvidia/libraries.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/nvidia/queue.h"
#include "targets/cuda/target.h"

namespace sardonyx::cuda {
namespace {

struct Card {
  CUdevice handle = 0;
  char name[128] = {};
  int architecture = 0;
  size_t memory = 0;
};

class NvidiaDriver final : public Driver {
 public:
  explicit NvidiaDriver(const Card& card) : card_(card), toolchain_(describe_nvrtc(card.architecture)) {
    check(api().cuDevicePrimaryCtxRetain(&context_, card.handle), "open the device");
  }

  size_t total_memory() const override { return card_.memory; }

  Planned plan(const Problem& problem) override {
    return plans_.find_or_make(problem, [&] { return ask_library(problem); });
  }

  std::byte* allocate(size_t bytes) override {
    const Current current(context_);
    CUdeviceptr address = 0;
    const CUresult result = api().cuMemAlloc(&address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate memory");
    return reinterpret_cast<std::byte*>(address);
  }
  void release(std::byte* data) noexcept override {
    const Current current(context_);
    api().cuMemFree(on_device(data));
  }
  std::byte* allocate_pinned(size_t bytes) override {
    const Current current(context_);
    void* address = nullptr;
    check(api().cuMemHostAlloc(&address, bytes, 0), "allocate pinned memory");
    return static_cast<std::byte*>(address);
  }
  Queue& create_queue() override {
    const std::lock_guard lock(mutex_);
    return *queues_.emplace_back(create_nvidia_queue(context_));
  }
  // Not by waiting for the context, which is an error while any thread captures.
  void wait_for_all() noexcept override {
    const std::lock_guard lock(mutex_);
    for (const auto& queue : queues_) queue->wait_from_any_thread();
  }

  std::string toolchain() const override { return toolchain_; }
  std::string_view prelude() const override { return kGpuPrelude; }
  std::string compile(const std::string& source) override {
    return compile_with_nvrtc(source, card_.architecture).image;
  }
  void* load_module(const std::string& image) override {
    const Current current(context_);
    CUmodule module = nullptr;
    check(api().cuModuleLoadData(&module, image.c_str()), "load kernels");
    return module;
  }
  void* find_function(void* module, const std::string& name) override {
    const Current current(context_);
    CUfunction function = nullptr;
    check(api().cuModuleGetFunction(&function, static_cast<CUmodule>(module), name.c_str()), "find a kernel");
    return function;
  }

 private:
  Planned ask_library(const Problem& problem) {
    const bool is_blas = problem.library == Library::Blas;
    if (!(is_blas ? has_cublas() : has_cudnn())) return {.refusal = "is not installed"};
    const Current current(context_);
    const std::lock_guard lock(planning_);
    std::unique_ptr<Planner>& planner = planners_[is_blas ? 0 : 1];
    try {
      if (!planner) planner = is_blas ? start_cublas() : start_cudnn();
      return planner->plan(problem, [&](NvidiaPlan& plan) { return keeps_nan(problem, plan); });
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Target) throw;
      return {.refusal = cat("cannot be used (", error.what(), ")")};
    }
  }

  // Runs it once with NaN in every input, which is what bytes of all ones are in each float type.
  bool keeps_nan(const Problem& problem, NvidiaPlan& plan) {
    const Layout& result = problem.tensors[Problem::kResult];
    const auto memory = [&](int64_t bytes) {
      std::byte* data = allocate(std::max<int64_t>(bytes, 1));
      if (!data)
        fail(ErrorKind::OutOfMemory, "the device is out of memory: cannot allocate ", bytes, " bytes");
      return std::shared_ptr<std::byte>(data, [this](std::byte* owned) { release(owned); });
    };
    const int64_t bytes = std::ranges::max(problem.tensors, {}, &Layout::bytes).bytes();
    const auto inputs = memory(bytes), output = memory(result.bytes()),
               workspace = memory(plan.workspace_bytes);
    if (!probes_) {
      probe_result_ = allocate_pinned(sizeof(double));
      check(api().cuStreamCreate(&probes_, CU_STREAM_NON_BLOCKING), "create a stream");
    }
    check(api().cuMemsetD8Async(on_device(inputs.get()), UINT8_MAX, bytes, probes_), "fill memory");
    check(api().cuMemsetD8Async(on_device(output.get()), 0, result.bytes(), probes_), "clear memory");
    Work work{.words = std::vector(Problem::kResult, reinterpret_cast<int64_t>(inputs.get()))};
    work.words.insert(work.words.end(),
                      {reinterpret_cast<int64_t>(output.get()), reinterpret_cast<int64_t>(workspace.get())});
    plan.run(work, probes_);
    check(api().cuMemcpyDtoHAsync(probe_result_, on_device(output.get()), size_of(result.dtype), probes_),
          "copy from the device");
    check(api().cuStreamSynchronize(probes_), "try a library's kernel");
    return std::isnan(load_number(result.dtype, probe_result_).real());
  }

  Card card_;
  std::string toolchain_;
  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::vector<std::unique_ptr<DriverQueue>> queues_;
  PlanCache plans_;
  std::mutex planning_;  // of the rest
  std::array<std::unique_ptr<Planner>, 2> planners_;
  CUstream probes_ = nullptr;
  std::byte* probe_result_ = nullptr;
};

// At least one. It makes no context, which would take device memory.
std::vector<Card> find_cards() {
  int version = 0, count = 0;
  const CUresult started = api().cuInit(0);
  if (started != CUDA_ERROR_NO_DEVICE) {
    check(started,
          "start (see what nvidia-smi says; a forked child of a process that used CUDA cannot use it)");
    check(api().cuDeviceGetCount(&count), "count the devices");
  }
  if (count == 0)
    fail(ErrorKind::Target, "NVIDIA's driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES");
  check(api().cuDriverGetVersion(&version), "report its version");
  if (version / 1000 < kCudaMajor) {
    fail(ErrorKind::Target, "this build needs a driver for CUDA ", kCudaMajor, ", got one for CUDA ",
         version / 1000, ".", version % 1000 / 10, ": update NVIDIA's driver");
  }
  std::vector<Card> cards(count);
  for (int index = 0; index < count; ++index) {
    Card& card = cards[index];
    int major = 0, minor = 0;
    for (const CUresult result :
         {api().cuDeviceGet(&card.handle, index),
          api().cuDeviceGetName(card.name, sizeof card.name - 1, card.handle),
          api().cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card.handle),
          api().cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card.handle),
          api().cuDeviceTotalMem(&card.memory, card.handle)}) {
      check(result, "describe a device");
    }
    card.architecture = 10 * major + minor;
  }
  return cards;
}

std::string describe() {
  const std::vector<Card> cards = find_cards();
  describe_nvrtc(cards[0].architecture);  // raises for a GPU that is too old
  std::string text;
  for (size_t i = 0; i < cards.size(); ++i) {
    text += cat("cuda:", i, " is ", cards[i].name, " (sm_", cards[i].architecture, ", ",
                cards[i].memory >> 20, " MiB); ");
  }
  text += "NVRTC " + nvrtc_version();
  if (!has_cublas()) text += "; no cuBLASLt";
  if (!has_cudnn()) text += "; no cuDNN";
  if (has_cublas() && has_cudnn()) return text + "; cuBLASLt; cuDNN";
  return text + " (slower without: pip install 'sardonyx[cuda]', built with the library's headers at hand)";
}

Gpu& open(int index) {
  const std::vector<Card> cards = find_cards();
  if (index >= std::ssize(cards)) {
    fail(ErrorKind::Target, "expected a device from cuda:0 to cuda:", cards.size() - 1, ", got cuda:", index);
  }
  nvrtc_version();  // found before the lock is taken
  static std::mutex mutex;
  static auto& opened = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = opened[index];
  if (!gpu) gpu = new Gpu(*new NvidiaDriver(cards[index]), {Device::Kind::Cuda, index});
  return *gpu;
}

const runtime::TargetRegistration nvidia_target = register_target("cuda", describe, open);

}  // namespace
}  // namespace sardonyx::cuda
