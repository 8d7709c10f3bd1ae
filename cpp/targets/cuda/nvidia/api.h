// NVIDIA's driver, as a table of functions.
#pragma once

#include <cuda.h>

#include "targets/cuda/nvidia/shared_library.h"

namespace sardonyx::cuda {

constexpr int kCudaMajor = CUDA_VERSION / 1000;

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
  SARDONYX_IMPORT(cuMemAlloc);
  SARDONYX_IMPORT(cuMemFree);
  SARDONYX_IMPORT(cuMemHostAlloc);
  SARDONYX_IMPORT(cuMemcpyHtoDAsync);
  SARDONYX_IMPORT(cuMemcpyDtoHAsync);
  SARDONYX_IMPORT(cuMemcpyDtoDAsync);
  SARDONYX_IMPORT(cuMemsetD8Async);
  SARDONYX_IMPORT(cuStreamCreate);
  SARDONYX_IMPORT(cuStreamSynchronize);
  SARDONYX_IMPORT(cuStreamWaitEvent);
  SARDONYX_IMPORT(cuStreamBeginCapture);
  SARDONYX_IMPORT(cuStreamEndCapture);
  SARDONYX_IMPORT(cuEventCreate);
  SARDONYX_IMPORT(cuEventRecord);
  SARDONYX_IMPORT(cuEventSynchronize);
  SARDONYX_IMPORT(cuModuleLoadData);
  SARDONYX_IMPORT(cuModuleGetFunction);
  SARDONYX_IMPORT(cuLaunchKernel);
  SARDONYX_IMPORT(cuGraphCreate);
  SARDONYX_IMPORT(cuGraphAddKernelNode);
  SARDONYX_IMPORT(cuGraphAddChildGraphNode);
  SARDONYX_IMPORT(cuGraphInstantiate);
  SARDONYX_IMPORT(cuGraphExecKernelNodeSetParams);
  SARDONYX_IMPORT(cuGraphExecChildGraphNodeSetParams);
  SARDONYX_IMPORT(cuGraphLaunch);
  SARDONYX_IMPORT(cuGraphDestroy);
  SARDONYX_IMPORT(cuGraphExecDestroy);
};

inline const Api& api() { return loaded<Api>(); }

inline void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  api().cuGetErrorName(result, &name);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::OutOfMemory : ErrorKind::Target, "CUDA failed to ",
       doing, ": ", name ? name : cat("error ", static_cast<int>(result)));
}

inline CUdeviceptr on_device(const std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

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

// Owns a handle of the driver or of a library.
template <class Handle>
using Descriptor = std::shared_ptr<std::remove_pointer_t<Handle>>;

}  // namespace sardonyx::cuda
