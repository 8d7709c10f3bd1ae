// Linked in front of the real cuDNN, it gives that the properties of an H100 in the place of a handle. The
// real library then checks each graph, chooses its engines and compiles them. Only running a plan is
// replaced.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "stand_in.h"

namespace {

constexpr char kH100[] = R"({"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
  "multiProcessorCount": 132, "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
  "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "totalGlobalMem": 85029158912, "l2CacheSize": 52428800,
  "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535], "smClockRateKHz": 1980000,
  "memClockRateKHz": 2619000, "memoryBusWidth": 5120, "oversizedSharedMemoryPerBlock": 0,
  "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "cudaDeviceId": 0})";
constexpr int64_t kResultId = 6;

cudnnBackendDescriptor_t device = nullptr;
// Of the last variant pack.
std::vector<int64_t> ids;
std::vector<void*> addresses;

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t*) {
  cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &device);
  cudnnBackendSetAttribute(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, sizeof kH100,
                           kH100);
  return cudnnBackendFinalize(device);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  static const auto real =
      reinterpret_cast<decltype(&cudnnBackendSetAttribute)>(dlsym(RTLD_NEXT, "cudnnBackendSetAttribute"));
  const auto set_device = [&](auto as) {
    return real(descriptor, as, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
  };
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) return set_device(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) set_device(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  if (name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)
    ids.assign(static_cast<const int64_t*>(values), static_cast<const int64_t*>(values) + count);
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
    addresses.assign(static_cast<void* const*>(values), static_cast<void* const*>(values) + count);
  return real(descriptor, name, type, count, values);
}

// The result starts with NaN, as the test of a ReLU expects.
cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!addresses[i]) return CUDNN_STATUS_BAD_PARAM;
    if (ids[i] == kResultId)
      enqueue_on_stand_in(
          [result = addresses[i]] { std::memset(result, std::getenv("LOSE_NAN") ? 0 : 0xff, 8); });
  }
  return CUDNN_STATUS_SUCCESS;
}
