// A Problem as an operation graph of cuDNN's backend API. NVIDIA's front-end library would do this too, but
// its headers take longer to compile than the rest of this target.
#pragma once

#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif

#include "targets/cuda/nvidia/libraries.h"

// The kernel cache came with 9.5.
#if defined(CUDNN_VERSION) && CUDNN_VERSION >= 90500
#define SARDONYX_HAS_CUDNN

namespace sardonyx::cuda {

struct Cudnn : SharedLibrary {
  Cudnn() : SharedLibrary("cudnn", CUDNN_MAJOR, "") {}
  SARDONYX_IMPORT(cudnnGetVersion);
  SARDONYX_IMPORT(cudnnCreate);
  SARDONYX_IMPORT(cudnnSetStream);
  SARDONYX_IMPORT(cudnnGetErrorString);
  SARDONYX_IMPORT(cudnnBackendCreateDescriptor);
  SARDONYX_IMPORT(cudnnBackendSetAttribute);
  SARDONYX_IMPORT(cudnnBackendGetAttribute);
  SARDONYX_IMPORT(cudnnBackendFinalize);
  SARDONYX_IMPORT(cudnnBackendDestroyDescriptor);
  SARDONYX_IMPORT(cudnnBackendExecute);
};

void check(cudnnStatus_t status);

// A backend descriptor. It keeps alive those that were set in it.
class Described {
 public:
  explicit Described(cudnnBackendDescriptorType_t type);

  template <class T>
  Described& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const T* values,
                 size_t count) {
    check(loaded<Cudnn>().cudnnBackendSetAttribute(get(), name, type, static_cast<int64_t>(count), values));
    return *this;
  }
  template <class T>
  Described& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, &value, 1);
  }
  Described& set(cudnnBackendAttributeName_t name, const Shape& numbers) {
    return set(name, CUDNN_TYPE_INT64, numbers.data(), numbers.size());
  }
  Described& set(cudnnBackendAttributeName_t name, std::span<const Described> parts);
  Described& set(cudnnBackendAttributeName_t name, const Described& part) { return set(name, {&part, 1}); }

  bool try_finalize() const { return loaded<Cudnn>().cudnnBackendFinalize(get()) == CUDNN_STATUS_SUCCESS; }
  Described& finalize();

  // Fills `values`, and returns how many there are.
  template <class T>
  int64_t read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T* values,
               size_t room) const {
    int64_t count = 0;
    check(loaded<Cudnn>().cudnnBackendGetAttribute(get(), name, type, static_cast<int64_t>(room), &count,
                                                   values));
    return count;
  }
  // Up to `most` of them. They keep this one alive.
  std::vector<Described> parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                               size_t most) const;

  cudnnBackendDescriptor_t get() const { return descriptor_.get(); }

 private:
  void keep(const Described& part);

  Descriptor<cudnnBackendDescriptor_t> descriptor_;
};

// The tensor of each role has the role's number, plus 1, as its id. Scalars that are passed by value follow.
constexpr int64_t kFirstScalarId = Problem::kRoles + 1;

struct OperationGraph {
  std::vector<Described> operations;
  std::vector<float> scalars;
};

OperationGraph operations_of(const Problem& problem);

}  // namespace sardonyx::cuda

#endif
