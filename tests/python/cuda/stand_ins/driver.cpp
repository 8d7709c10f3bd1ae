// Stands in for libcuda, to run the layer above it without a GPU. Memory is the host's, and kernels do
// nothing. It refuses what the real driver refuses: a call without a context, a module that is no code, a
// missing kernel.
#include <cuda.h>
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

thread_local int contexts = 0;
std::map<CUdeviceptr, size_t> blocks;
size_t used = 0;

long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

template <class T>
CUresult give(T* out, T value, bool needs_context = true) {
  *out = value;
  return needs_context && contexts == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult in_context() { return contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult copy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return in_context();
}

}  // namespace

extern "C" {
int launches = 0;
int synchronizations = 0;
int current_contexts() { return contexts; }
size_t allocated_bytes() { return used; }
}

CUresult cuInit(unsigned) { return setting("DEVICES", 2) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorName(CUresult, const char** name) {
  return give(name, "CUDA_ERROR_OF_THE_STAND_IN", false);
}
CUresult cuDriverGetVersion(int* version) {
  return give<int>(version, setting("VERSION", CUDA_VERSION), false);
}
CUresult cuDeviceGetCount(int* count) { return give<int>(count, setting("DEVICES", 2), false); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index, false); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give<size_t>(bytes, 1 << 30, false); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int architecture = setting("ARCHITECTURE", 90);
  return give(
      value,
      attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10,
      false);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return give(context, reinterpret_cast<CUcontext>(&used), false);
}
CUresult cuCtxPushCurrent(CUcontext) { return give(&contexts, contexts + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&contexts, contexts - 1, false); }
CUresult cuCtxSynchronize() { return give(&synchronizations, synchronizations + 1); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (used + bytes > static_cast<size_t>(setting("FREE_BYTES", 1 << 30))) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, bytes));
  used += blocks[*address] = bytes;
  return in_context();
}
CUresult cuMemFree(CUdeviceptr address) {
  used -= blocks.extract(address).mapped();
  std::free(host(address));
  return in_context();
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) { return give(address, std::malloc(bytes)); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return copy(host(to), from, bytes);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return copy(to, host(from), bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return copy(host(to), host(from), bytes);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, reinterpret_cast<CUstream>(&used));
}
CUresult cuStreamSynchronize(CUstream) { return give(&synchronizations, synchronizations + 1); }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, reinterpret_cast<CUevent>(&used)); }
CUresult cuEventRecord(CUevent, CUstream) { return in_context(); }
CUresult cuEventSynchronize(CUevent) { return give(&synchronizations, synchronizations + 1); }

// A cubin is an ELF file whose names come before its section headers. PTX is text.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const char* bytes = static_cast<const char*>(image);
  const bool is_cubin = std::memcmp(bytes, ELFMAG, SELFMAG) == 0;
  if (!is_cubin && !std::strstr(bytes, ".target")) return CUDA_ERROR_INVALID_IMAGE;
  const size_t size = is_cubin ? static_cast<const Elf64_Ehdr*>(image)->e_shoff : std::strlen(bytes);
  return give(module, reinterpret_cast<CUmodule>(new std::string(bytes, size)));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (reinterpret_cast<std::string*>(module)->find(name) == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  return give(function, reinterpret_cast<CUfunction>(module));
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned, unsigned, unsigned threads_x,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (!function || !stream || !arguments || blocks_x == 0 || threads_x > 1024)
    return CUDA_ERROR_INVALID_VALUE;
  return give(&launches, launches + 1);
}
