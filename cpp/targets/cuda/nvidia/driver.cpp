// The cuda target: a Driver over NVIDIA's.
//
// It works in the device's primary context, which PyTorch and the other users of the runtime API share, and
// leaves each thread's current context as it found it.
#include <deque>
#include <mutex>

#include "targets/cuda/nvidia/libraries.h"
#include "targets/cuda/nvidia/nvidia.h"
#include "targets/cuda/nvidia/shared_library.h"
#include "targets/cuda/target.h"

namespace sardonyx::cuda {
namespace {

struct Api : SharedLibrary {
  Api()
      : SharedLibrary("cuda", 1,
                      "install NVIDIA's driver, or give the container the GPU (docker run --gpus all)") {}
  SARDONYX_IMPORT(cuInit);
  SARDONYX_IMPORT(cuGetErrorName);
  SARDONYX_IMPORT(cuDriverGetVersion);
  SARDONYX_IMPORT(cuDeviceGetCount);
  SARDONYX_IMPORT(cuDeviceGet);
  SARDONYX_IMPORT(cuDeviceGetName);
  SARDONYX_IMPORT(cuDeviceGetAttribute);
  SARDONYX_IMPORT(cuDeviceTotalMem);
  SARDONYX_IMPORT(cuDevicePrimaryCtxRetain);
  SARDONYX_IMPORT(cuCtxPushCurrent);
  SARDONYX_IMPORT(cuCtxPopCurrent);
  SARDONYX_IMPORT(cuCtxSynchronize);
  SARDONYX_IMPORT(cuMemAlloc);
  SARDONYX_IMPORT(cuMemFree);
  SARDONYX_IMPORT(cuMemHostAlloc);
  SARDONYX_IMPORT(cuMemcpyHtoDAsync);
  SARDONYX_IMPORT(cuMemcpyDtoHAsync);
  SARDONYX_IMPORT(cuMemcpyDtoDAsync);
  SARDONYX_IMPORT(cuStreamCreate);
  SARDONYX_IMPORT(cuStreamSynchronize);
  SARDONYX_IMPORT(cuEventCreate);
  SARDONYX_IMPORT(cuEventRecord);
  SARDONYX_IMPORT(cuEventSynchronize);
  SARDONYX_IMPORT(cuModuleLoadData);
  SARDONYX_IMPORT(cuModuleGetFunction);
  SARDONYX_IMPORT(cuLaunchKernel);
};

const Api& api() { return loaded<Api>(); }

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  api().cuGetErrorName(result, &name);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::OutOfMemory : ErrorKind::Target, "CUDA failed to ",
       doing, ": ", name ? name : cat("error ", static_cast<int>(result)));
}

CUdeviceptr on_device(const std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

// While one lives, the context is current. If that fails, so does the call that follows.
class Current {
 public:
  explicit Current(CUcontext context) : pushed_(api().cuCtxPushCurrent(context) == CUDA_SUCCESS) {}
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    CUcontext popped = nullptr;
    if (pushed_) api().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
};

class NvidiaQueue final : public Queue {
 public:
  // A blocking stream: its work follows whatever was queued on the legacy default stream, the one that we
  // name to DLPack producers. Blocking streams do not wait for one another.
  explicit NvidiaQueue(CUcontext context) : context_(context) {
    const Current current(context_);
    check(api().cuStreamCreate(&stream_, CU_STREAM_DEFAULT), "create a stream");
    for (CUevent& mark : marks_)
      check(api().cuEventCreate(&mark, CU_EVENT_DISABLE_TIMING), "create an event");
  }

  void upload(std::byte* to, const std::byte* pinned, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyHtoDAsync(on_device(to), pinned, bytes, stream_), "copy to the device");
  }
  void download(std::byte* pinned, const std::byte* from, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyDtoHAsync(pinned, on_device(from), bytes, stream_), "copy from the device");
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const Current current(context_);
    check(api().cuMemcpyDtoDAsync(on_device(to), on_device(from), bytes, stream_), "copy on the device");
  }
  void launch(void* function, unsigned blocks, std::span<const int64_t> parameters,
              std::span<const Region>) override {
    const Current current(context_);
    void* arguments[] = {const_cast<int64_t*>(parameters.data())};
    check(api().cuLaunchKernel(static_cast<CUfunction>(function), blocks, 1, 1, kThreads, 1, 1, 0, stream_,
                               arguments, nullptr),
          "launch a kernel");
  }
  bool multiply(const Gemm& gemm, const Workspace& workspace) override {
    const Current current(context_);
    if (!cublas_) cublas_ = start_cublas(stream_);
    return *cublas_ && (*cublas_)->run(gemm, workspace);
  }
  bool convolve(const Convolution& convolution, const Workspace& workspace) override {
    const Current current(context_);
    if (!cudnn_) cudnn_ = start_cudnn(stream_);
    return *cudnn_ && (*cudnn_)->run(convolution, workspace);
  }

  void set_mark(int mark) override {
    const Current current(context_);
    check(api().cuEventRecord(marks_[mark], stream_), "record an event");
  }
  void wait_for_mark(int mark) override {
    const Current current(context_);
    check(api().cuEventSynchronize(marks_[mark]), "run the queued work");
  }
  void wait() override {
    const Current current(context_);
    check(api().cuStreamSynchronize(stream_), "run the queued work");
  }

 private:
  CUcontext context_;
  CUstream stream_ = nullptr;
  CUevent marks_[kMarks] = {};
  // Unset until first needed; null if the library would not start.
  std::optional<std::unique_ptr<Session<Gemm>>> cublas_;
  std::optional<std::unique_ptr<Session<Convolution>>> cudnn_;
};

struct Card {
  CUdevice handle = 0;
  char name[128] = {};
  int architecture = 0;
  size_t memory = 0;
};

class NvidiaDriver final : public Driver {
 public:
  explicit NvidiaDriver(const Card& card)
      : card_(card), toolchain_(cat("NVRTC ", nvrtc_version(), " ", nvrtc_options(card.architecture))) {
    check(api().cuDevicePrimaryCtxRetain(&context_, card.handle), "open the device");
  }

  size_t total_memory() const override { return card_.memory; }
  bool has_library(Library library) override { return library == Library::Blas ? has_cublas() : has_cudnn(); }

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
    return queues_.emplace_back(context_);
  }
  void wait_for_all() noexcept override {
    const Current current(context_);
    api().cuCtxSynchronize();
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
  Card card_;
  std::string toolchain_;
  CUcontext context_ = nullptr;
  std::mutex mutex_;
  std::deque<NvidiaQueue> queues_;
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
  nvrtc_options(cards[0].architecture);  // raises for a GPU that is too old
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
