// Stands in for libcuda, to run the layer above it without a GPU. Memory is the host's, and kernels do
// nothing. It refuses what the real driver refuses: a call without a context, a module that is no code, a
// missing kernel, an allocation or a wait during a capture. The toolkit's stub is behind it for all other
// calls.
#include <cuda.h>
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "stand_in.h"

struct CUgraphNode_st {
  size_t index;
};

// Each node is a kernel, or the work of a child graph.
struct CUgraph_st {
  std::vector<std::vector<std::function<void()>>> nodes;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

thread_local int contexts = 0;
std::map<CUdeviceptr, size_t> blocks;
size_t used = 0;
thread_local CUgraph capture = nullptr;
CUevent on_default_stream = nullptr;

long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : otherwise;
}

template <class T>
CUresult give(T* out, T value, bool needs_context = true) {
  *out = value;
  return needs_context && contexts == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult in_context() {
  return capture    ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
         : contexts ? CUDA_SUCCESS
                    : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult count(int& counter) {
  ++counter;
  return in_context();
}

bool is_valid(const CUDA_KERNEL_NODE_PARAMS& kernel) {
  return kernel.func && kernel.kernelParams && !kernel.extra && kernel.blockDimX <= 1024 &&
         kernel.gridDimX * kernel.gridDimY * kernel.gridDimZ * kernel.blockDimY * kernel.blockDimZ > 0;
}

// Each node must follow the one before it.
CUresult add_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                  std::vector<std::function<void()>> work) {
  const size_t index = graph->nodes.size();
  if (count != (index > 0) || (count && after[0]->index != index - 1)) return CUDA_ERROR_INVALID_VALUE;
  graph->nodes.push_back(std::move(work));
  return give(node, new CUgraphNode_st{index});
}

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult copy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return in_context();
}

}  // namespace

extern "C" {
int launches = 0;
int graph_launches = 0;
int captures = 0;
int synchronizations = 0;
int followings = 0;  // of the default stream
int current_contexts() { return contexts; }
size_t allocated_bytes() { return used; }
}

void enqueue_on_stand_in(const std::function<void()>& work) {
  capture ? capture->nodes[0].push_back(work) : work();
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

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream) {
  std::memset(host(to), byte, bytes);
  return in_context();
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  return give(stream, reinterpret_cast<CUstream>(&used));
}
CUresult cuStreamSynchronize(CUstream) { return count(synchronizations); }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, reinterpret_cast<CUevent>(new char)); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  if (stream == CU_STREAM_LEGACY) on_default_stream = event;
  return in_context();
}
CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned) {
  return std::exchange(on_default_stream, nullptr) == event ? count(followings) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuEventSynchronize(CUevent) { return count(synchronizations); }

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
  return count(launches);
}

CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) {
  if (setting("REFUSE_CAPTURE", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  const CUresult result = count(captures);
  capture = new CUgraph_st;
  capture->nodes.resize(1);
  return result;
}
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) { return give(graph, std::exchange(capture, nullptr)); }
CUresult cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new CUgraph_st); }
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* kernel) {
  return is_valid(*kernel) ? add_node(node, graph, after, count, {}) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                                  CUgraph child) {
  return add_node(node, graph, after, count, child->nodes.at(0));
}
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{*graph});
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* kernel) {
  return is_valid(*kernel) && executable->nodes.at(node->index).empty() ? in_context()
                                                                        : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child) {
  const auto before = std::exchange(executable->nodes.at(node->index), child->nodes.at(0));
  return before.size() == child->nodes[0].size() ? in_context() : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream) {
  for (const auto& node : executable->nodes) {
    for (const auto& work : node) work();
  }
  return count(graph_launches);
}
CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return in_context();
}
CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  return in_context();
}

// cuDNN loads the kernels that it compiles with these.
CUresult cuLibraryLoadData(CUlibrary* library, const void*, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  return give(library, reinterpret_cast<CUlibrary>(&used), false);
}
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char*) {
  return give(kernel, reinterpret_cast<CUkernel>(&used), false);
}
CUresult cuKernelGetFunction(CUfunction* function, CUkernel) {
  return give(function, reinterpret_cast<CUfunction>(&used), false);
}
CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel, CUdevice) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuLibraryUnload(CUlibrary) { return CUDA_SUCCESS; }
